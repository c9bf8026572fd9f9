//! Which traces to measure.

use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::Shell;

const SHARED: &str = "../shared/data/traces";
const BUNDLED: &str = "crates/devheap-cli/examples/traces";

pub struct Trace {
    pub name: String,
    pub path: PathBuf,
}

impl Trace {
    fn at(path: &Path) -> Result<Self> {
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        let name = file.trim_end_matches(".gz").trim_end_matches(".csv").escape_debug().to_string();
        Ok(Self { name, path: path::absolute(path)? })
    }
}

/// The traces in the given files and folders, or else in the default folder. There is at least one.
pub fn find(sh: &Shell, given: &[PathBuf]) -> Result<Vec<Trace>> {
    let default = [sh.current_dir().join(if sh.path_exists(SHARED) { SHARED } else { BUNDLED })];
    let mut files = Vec::new();
    for path in if given.is_empty() { &default } else { given } {
        if fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?.is_dir() {
            let mut inside = sh.read_dir(path::absolute(path)?)?;
            inside.retain(|file| file.to_string_lossy().trim_end_matches(".gz").ends_with(".csv"));
            ensure!(!inside.is_empty(), "{} holds no .csv or .csv.gz file", path.display());
            files.extend(inside);
        } else {
            files.push(path.clone());
        }
    }
    files.iter().map(|file| Trace::at(file)).collect()
}
