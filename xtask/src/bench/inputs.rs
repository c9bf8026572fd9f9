//! Which files to measure.

use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::Shell;

const SHARED: &str = "../shared/data";
const BUNDLED: &str = "crates/devheap-cli/examples";

pub const TRACES: Format = Format { folder: "traces", endings: &[".csv", ".csv.gz"] };

/// The judge reads a graph only if it is gzipped.
pub const GRAPHS: Format = Format { folder: "graphs", endings: &[".json.gz"] };

pub const PACKING: Format = Format { folder: "packing", endings: &[".csv", ".csv.gz"] };

/// None is bundled.
pub const SNAPSHOTS: Format = Format { folder: "snapshots", endings: &[".pickle"] };

pub struct Input {
    pub name: String,
    pub path: PathBuf,
}

pub struct Format {
    folder: &'static str,
    endings: &'static [&'static str],
}

impl Format {
    /// The inputs in the given files and folders, or else in the default folder. There is at least one.
    pub fn find(&self, sh: &Shell, given: &[PathBuf]) -> Result<Vec<Input>> {
        let [shared, bundled] = [SHARED, BUNDLED].map(|data| sh.current_dir().join(data).join(self.folder));
        let default = [if shared.exists() { shared } else { bundled }];
        let mut files = Vec::new();
        for path in if given.is_empty() { &default } else { given } {
            if fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?.is_dir() {
                let mut inside = sh.read_dir(path::absolute(path)?)?;
                inside.retain(|file| self.stem(&file.to_string_lossy()).is_some());
                ensure!(!inside.is_empty(), "{} holds no {} file", path.display(), self.endings.join(" or "));
                files.extend(inside);
            } else {
                files.push(path.clone());
            }
        }
        files.iter().map(|file| self.input_at(file)).collect()
    }

    /// The inputs in the shared folder, if there is one.
    pub fn shared(&self, sh: &Shell) -> Result<Vec<Input>> {
        let folder = sh.current_dir().join(SHARED).join(self.folder);
        if folder.exists() { self.find(sh, &[folder]) } else { Ok(Vec::new()) }
    }

    fn input_at(&self, path: &Path) -> Result<Input> {
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        let name = self.stem(&file).unwrap_or(&file).escape_debug().to_string();
        Ok(Input { name, path: path::absolute(path)? })
    }

    fn stem<'a>(&self, file: &'a str) -> Option<&'a str> {
        self.endings.iter().find_map(|ending| file.strip_suffix(ending))
    }
}
