//! The licences of what devheap's packages are built from: which are accepted, and their notices.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use spdx::{Expression, ParseMode};
use xshell::Shell;

use crate::packages::{Package, Packages};

/// The name of the file of notices, beside `LICENSE`.
pub const NOTICES_FILE: &str = "LICENSE-THIRD-PARTY";

/// Each of these asks no more of a user than that its notice be kept.
const ACCEPTED: [&str; 7] =
    ["Apache-2.0", "Apache-2.0 WITH LLVM-exception", "BSD-3-Clause", "ISC", "MIT", "Unicode-3.0", "Zlib"];

/// How the name of a file with a licence or a notice starts.
const NOTICE_NAMES: [&str; 5] = ["COPYING", "COPYRIGHT", "LICEN", "NOTICE", "UNLICENSE"];

const PREAMBLE: &str = "\
devheap is built with the Rust standard library (Copyright The Rust Project Developers, used under
Apache-2.0, whose text is in LICENSE) and with the crates below. Each text follows the crates that it came with.
";

/// Fails unless every dependency of a shipped package has an accepted licence, and a notice to pass on.
pub fn check(sh: &Shell) -> Result<()> {
    let packages = Packages::read(sh)?;
    let shipped: Vec<_> = packages.published().map(|package| &*package.name).chain(["devheap-py"]).collect();
    let dependencies = packages.dependencies_of(sh, &shipped)?;
    notices(sh, &dependencies)?;
    eprintln!("The licences of {} dependencies are accepted.", dependencies.len());
    Ok(())
}

/// The text that must go with a binary that is built from these packages.
pub fn notices(sh: &Shell, dependencies: &[&Package]) -> Result<String> {
    let mut owners_by_text = BTreeMap::<_, Vec<_>>::new();
    for package in dependencies {
        let texts = accept(package.licence.as_deref()).and_then(|()| texts_of(sh, package));
        for text in texts.with_context(|| format!("cannot ship {}", package.label()))? {
            owners_by_text.entry(text).or_default().push(package.label());
        }
    }
    let rule = "=".repeat(80);
    let section =
        |(text, owners): (_, Vec<String>)| format!("\n{rule}\n{}\n{rule}\n\n{text}\n", owners.join("\n"));
    Ok(PREAMBLE.to_owned() + &owners_by_text.into_iter().map(section).collect::<String>())
}

fn accept(licence: Option<&str>) -> Result<()> {
    let licence = licence.context("it names no licence")?;
    // Lax, because older crates write `MIT/Apache-2.0`.
    let expression = Expression::parse_mode(licence, ParseMode::LAX).map_err(anyhow::Error::msg)?;
    let is_accepted = expression.evaluate(|term| ACCEPTED.contains(&&*term.to_string()));
    ensure!(is_accepted, "its licence is {licence}, and only these are accepted: {}", ACCEPTED.join(", "));
    Ok(())
}

fn texts_of(sh: &Shell, package: &Package) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for file in sh.read_dir(&package.folder)? {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
        if NOTICE_NAMES.iter().any(|start| name.starts_with(start)) {
            texts.push(sh.read_file(file)?.trim_end().to_owned());
        }
    }
    ensure!(!texts.is_empty(), "it has no file with its licence");
    Ok(texts)
}

#[cfg(test)]
mod tests {
    use super::accept;

    #[test]
    fn one_accepted_choice_is_enough() {
        for licence in ["MIT", "Unlicense/MIT", "GPL-3.0-only OR ISC", "(MIT OR BSL-1.0) AND Unicode-3.0"] {
            accept(Some(licence)).unwrap();
        }
    }

    #[test]
    fn a_licence_that_asks_more_or_is_unknown_is_refused() {
        for licence in [Some("MPL-2.0"), Some("MIT AND GPL-3.0-only"), Some("see the website"), None] {
            assert!(accept(licence).is_err(), "{licence:?}");
        }
    }
}
