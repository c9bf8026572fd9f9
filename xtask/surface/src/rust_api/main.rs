//! `rust-api FOLDER` prints the facade's surface, from the folder with the rustdoc JSON of every crate.

mod closed;
mod merge;

use std::collections::HashMap;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use public_api::PublicItem;
use rustdoc_types::{Crate, Impl, ItemEnum};

/// Traits that no program on stable Rust can depend on.
const IGNORED_TRAITS: [&str; 5] = ["Drop", "Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"];

fn main() -> Result<()> {
    let folder = PathBuf::from(env::args_os().nth(1).context("name the folder of JSON files")?);
    let (merged, file) = (merge::facade(&folder)?, folder.join("merged.json"));
    fs::write(&file, merged.to_string())?;
    let api = public_api::Builder::from_rustdoc_json(file).omit_blanket_impls(true).build()?;
    let facade: Crate = serde_json::from_value(merged)?;

    let reachable = HashMap::from_iter(api.items().map(|item| (item.id(), item)));
    for item in api.items().filter(|item| is_a_promise(item, &facade)) {
        let line = as_users_see_it(item);
        // Becoming `const` is an addition.
        if let Some(function) = line.strip_prefix("pub const ").filter(|rest| rest.contains("fn ")) {
            println!("pub {function}");
        }
        if let Some(parts) = closed::parts(item.id(), &facade, &reachable) {
            println!("{line} {parts}");
        }
        if matches!(&facade.index[&item.id()].inner, ItemEnum::Trait(it) if it.is_dyn_compatible) {
            println!("{line} can be dyn");
        }
        println!("{line}");
    }
    Ok(())
}

/// To them an `unsafe impl Send` is like the compiler's own, and a tuple of private fields like any other struct.
fn as_users_see_it(item: &PublicItem) -> String {
    let line = item.to_string().replacen("unsafe impl", "impl", 1);
    match line.rsplit_once('(') {
        Some((name, fields)) if name.contains("pub struct ") && !fields.contains(char::is_alphabetic) => {
            name.into()
        }
        _ => line,
    }
}

/// Leaves out what can change without a user noticing, and what another line already says.
fn is_a_promise(item: &PublicItem, facade: &Crate) -> bool {
    let parent = item.parent_id().map(|id| &facade.index[&id].inner);
    match &facade.index[&item.id()].inner {
        ItemEnum::Impl(Impl { trait_: Some(name), is_negative, .. }) => {
            !is_negative && !IGNORED_TRAITS.contains(&name.path.as_str())
        }
        ItemEnum::Impl(inherent) => !inherent.generics.params.is_empty(),
        ItemEnum::Function(_) => !matches!(parent, Some(ItemEnum::Impl(Impl { trait_: Some(_), .. }))),
        _ => true,
    }
}
