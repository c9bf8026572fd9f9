//! Compares a public surface with its listing in `ci/compat/`.
//!
//! A surface is a set of lines, each of which is one promise. So a change is a lost line and a new one, and a
//! surface that must not grow in some place has a line that says all that is there.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

/// The environment variable that tells a test to accept what is new.
pub const ACCEPT: &str = "DEVHEAP_COMPAT_ACCEPT";

/// Fails, with the differences, unless `ci/compat/NAME.txt` has exactly these lines. With `accept`, new lines are
/// added to it instead.
pub fn check(name: &str, today: impl IntoIterator<Item = String>, accept: bool) -> io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is in xtask/");
    let listing = root.join(format!("ci/compat/{name}.txt"));
    compare(&listing, &today.into_iter().collect(), accept)
}

fn compare(listing: &Path, today: &BTreeSet<String>, accept: bool) -> io::Result<()> {
    let promised: BTreeSet<_> = match fs::read_to_string(listing) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => BTreeSet::new(),
        text => text?.lines().map(String::from).collect(),
    };
    let lost: String = promised.difference(today).map(|line| format!("- {line}\n")).collect();
    let new: String = today.difference(&promised).map(|line| format!("+ {line}\n")).collect();
    let refuse = |why| Err(io::Error::other(format!("{}: {why}\n{lost}{new}", listing.display())));
    if today.is_empty() {
        refuse("nothing was found to compare")
    } else if !lost.is_empty() {
        refuse("something was lost or changed, which breaks programs that use it")
    } else if new.is_empty() {
        Ok(())
    } else if accept {
        fs::write(listing, today.iter().flat_map(|line| [line, "\n"]).collect::<String>())
    } else {
        refuse("this is new; to promise it for good, run `cargo xtask compat --accept`")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The complaint, if any, and the listing afterwards. Each letter stands for a line.
    fn outcome(listed: Option<&str>, today: &str, accept: bool) -> (Option<String>, String) {
        let folder = tempfile::tempdir().unwrap();
        let listing = folder.path().join("surface.txt");
        if let Some(listed) = listed {
            fs::write(&listing, listed).unwrap();
        }
        let result = compare(&listing, &today.chars().map(String::from).collect(), accept);
        (result.err().map(|error| error.to_string()), fs::read_to_string(listing).unwrap_or_default())
    }

    #[test]
    fn the_same_lines_pass_in_any_order_and_with_any_line_ends() {
        assert_eq!(outcome(Some("b\r\na"), "ab", false).0, None);
    }

    #[test]
    fn a_loss_or_a_change_fails_and_cannot_be_accepted() {
        for (today, differences) in [("a", "\n- b\n"), ("ac", "\n- b\n+ c\n")] {
            for accept in [false, true] {
                let (complaint, listing) = outcome(Some("a\nb\n"), today, accept);
                assert!(complaint.is_some_and(|text| text.contains("lost") && text.ends_with(differences)));
                assert_eq!(listing, "a\nb\n");
            }
        }
    }

    #[test]
    fn an_addition_fails_until_it_is_accepted() {
        let (complaint, listing) = outcome(Some("b\n"), "ab", false);
        assert!(complaint.unwrap().ends_with("--accept`\n+ a\n"));
        assert_eq!(listing, "b\n");
        assert_eq!(outcome(Some("b\n"), "ab", true), (None, "a\nb\n".into()));
    }

    #[test]
    fn a_missing_listing_fails_until_it_is_written() {
        assert!(outcome(None, "a", false).0.is_some());
        assert_eq!(outcome(None, "a", true), (None, "a\n".into()));
    }

    #[test]
    fn an_empty_surface_is_never_accepted() {
        assert!(outcome(None, "", true).0.is_some());
    }
}
