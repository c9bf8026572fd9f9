//! `devheap completions`: the script with which a shell completes the command's words.

use std::io::Write;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::args::Cli;
use crate::status::{Failure, Result, Status};
use crate::terminal;

pub(crate) fn command(shell: Shell, json: bool, out: &mut dyn Write) -> Result<Status> {
    if json {
        return Err(Failure::BadInput("a completion script has no JSON form; leave out --json".into()));
    }
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "devheap", &mut script);
    terminal::print(out, String::from_utf8_lossy(&script))?;
    Ok(Status::Done)
}
