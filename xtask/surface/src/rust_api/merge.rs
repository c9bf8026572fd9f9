//! Joins the rustdoc JSON of our crates into that of one crate.
//!
//! `public-api` does not follow a re-export into another crate. In the joined one it names every item as a user
//! of the facade does, so an item can move between files and crates without changing its line.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustdoc_types::FORMAT_VERSION;
use serde_json::{Map, Value, json};

/// What makes two ids the same item.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    /// Its kind and where it is defined, which every crate knows it by.
    Defined(String),
    /// Its crate and its id there.
    Local(usize, u64),
}

#[derive(Default)]
struct Merged {
    ids: HashMap<Identity, usize>,
    index: Map<String, Value>,
    paths: Map<String, Value>,
}

/// The facade, with the items of every crate of ours that it depends on.
pub fn facade(folder: &Path) -> Result<Value> {
    let (mut facade, mut merged) = (read(folder, "devheap")?, Merged::default());
    let names = entries(&facade["external_crates"]).filter_map(|(_, it)| it["name"].as_str());
    for (number, name) in (1..).zip(names.filter(|name| name.starts_with("devheap_"))) {
        merged.add(number, &read(folder, name)?);
    }
    facade["root"] = merged.add(0, &facade);
    facade["index"] = merged.index.into();
    facade["paths"] = merged.paths.into();
    Ok(facade)
}

fn read(folder: &Path, name: &str) -> Result<Value> {
    let file = folder.join(name).with_extension("json");
    let json: Value =
        serde_json::from_slice(&fs::read(&file).with_context(|| format!("cannot read {file:?}"))?)?;
    let version = &json["format_version"];
    ensure!(
        *version == FORMAT_VERSION,
        "this rustdoc writes version {version} of its JSON, not {FORMAT_VERSION}: use Rust 1.95, or update \
         public-api and rustdoc-types"
    );
    Ok(json)
}

impl Merged {
    /// Returns the new id of the crate's root.
    fn add(&mut self, number: usize, json: &Value) -> Value {
        let mut new_id = |id: u64| {
            let identity = match json["paths"].get(id.to_string()) {
                Some(summary) => Identity::Defined(format!("{} {}", summary["kind"], summary["path"])),
                None => Identity::Local(number, id),
            };
            let next = self.ids.len();
            *self.ids.entry(identity).or_insert(next)
        };
        for (_, item) in entries(&json["index"]).filter(|(_, item)| item["crate_id"] == 0) {
            let mut item = item.clone();
            renumber(&mut item["id"], &mut new_id);
            renumber(&mut item["inner"], &mut new_id);
            self.index.insert(item["id"].to_string(), item);
        }
        for (id, summary) in entries(&json["paths"]) {
            let mut summary = summary.clone();
            summary["path"] = without_private_modules(&summary["path"]);
            self.paths.insert(new_id(id.parse().expect("an id is a number")).to_string(), summary);
        }
        let mut root = json["root"].clone();
        renumber(&mut root, &mut new_id);
        root
    }
}

/// Every number inside an item is an id.
fn renumber(json: &mut Value, new_id: &mut impl FnMut(u64) -> usize) {
    match json {
        Value::Number(id) => *id = new_id(id.as_u64().expect("an id is unsigned")).into(),
        Value::Array(items) => items.iter_mut().for_each(|item| renumber(item, new_id)),
        Value::Object(items) => items.values_mut().for_each(|item| renumber(item, new_id)),
        _ => {}
    }
}

/// Other people's items move too: `core::io::error::Error` is known to its users as `std::io::Error`.
fn without_private_modules(path: &Value) -> Value {
    match path.as_array().map(Vec::as_slice) {
        Some([root, module, .., name]) if ["std", "core", "alloc"].iter().any(|it| root == it) => {
            json!(["std", module, name])
        }
        Some([root, .., name]) => json!([root, name]),
        _ => path.clone(),
    }
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}
