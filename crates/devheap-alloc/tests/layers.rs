//! The heap's modules use one another in one direction only.

use std::fs;
use std::path::{Path, PathBuf};

/// The modules that a file declares, each with the number of its group of adjacent lines.
fn layers(file: &Path) -> Vec<(String, usize)> {
    let text = fs::read_to_string(file).unwrap();
    let groups =
        text.split("\n\n").enumerate().flat_map(|(layer, group)| group.lines().map(move |it| (it, layer)));
    groups
        .filter_map(|(line, layer)| Some((line.strip_prefix("mod ")?.strip_suffix(';')?.into(), layer)))
        .collect()
}

/// A module's own file, or all those in its folder.
fn files(module: &Path) -> Vec<PathBuf> {
    match fs::read_dir(module) {
        Ok(entries) => entries.map(|entry| entry.unwrap().path()).collect(),
        Err(_) => vec![module.with_extension("rs")],
    }
}

/// Fails if a module of `parent` names one of a later group, or another of its own, by a path with this prefix.
fn assert_layered(parent: &Path, prefix: &str, is_exempt: fn(&str) -> bool) {
    let layers = layers(parent);
    assert!(layers.len() > 10, "{layers:?}");
    for (user, layer) in layers.iter().filter(|(name, _)| !is_exempt(name)) {
        for file in files(&parent.with_file_name(user)) {
            let text = fs::read_to_string(&file).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            for (used, _) in code.flat_map(|line| {
                layers.iter().filter(move |it| line.contains(&format!("{prefix}{}::", it.0)))
            }) {
                let is_earlier = layers.iter().any(|(name, earlier)| name == used && earlier < layer);
                assert!(is_earlier || used == user, "{} uses {used}", file.display());
            }
        }
    }
}

#[test]
fn each_module_uses_only_those_declared_before_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert_layered(&source.join("lib.rs"), "crate::", |name| name == "interleavings");
    assert_layered(&source.join("heap/mod.rs"), "super::", |_| false);
}
