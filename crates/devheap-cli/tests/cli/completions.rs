//! `devheap completions`.

use std::fs;
use std::process::Command;

use crate::{Job, assert_says, expect};

/// What bash offers for the last of these words.
fn offered_by_bash(words: &str) -> String {
    const ASK: &str = r#"source ./script; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _devheap devheap "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo -n "${COMPREPLY[*]}""#;
    let job = Job::empty();
    fs::write(job.path("script"), job.output("completions bash", 0).0).unwrap();
    let mut bash = Command::new("bash");
    expect(bash.current_dir(&job.0).args(["-c", ASK, "bash"]).args(words.split(' ')).output().unwrap(), 0).0
}

#[test]
fn bash_completes_commands_flags_and_values() {
    assert_eq!(offered_by_bash("devheap rep"), "replay");
    assert_eq!(offered_by_bash("devheap run --timel"), "--timeline");
    assert_eq!(offered_by_bash("devheap completions z"), "zsh");
}

#[test]
fn each_shell_gets_a_script_of_its_own() {
    for (shell, registration) in [
        ("elvish", "arg-completer[devheap]"),
        ("fish", "complete -c devheap"),
        ("powershell", "Register-ArgumentCompleter"),
        ("zsh", "#compdef devheap"),
    ] {
        assert_says(&Job::empty().output(&format!("completions {shell}"), 0).0, &[registration, "timeline"]);
    }
}

#[test]
fn an_unknown_shell_or_json_is_refused() {
    assert_says(&Job::empty().output("completions csh", 2).1, &["csh", "bash", "zsh"]);
    assert_says(&Job::empty().output("completions bash --json", 2).1, &["--json"]);
}
