//! The longest that one call holds the heap's lock.

use std::process::Command;

use anyhow::Result;
use xshell::Shell;

use super::contender::Figures;
use super::speed::least_of_rounds;
use super::table::Table;
use crate::build;

const CASES: [(&str, &str); 7] = [
    ("allocating and freeing them", "filling"),
    ("one request for all their memory, while it is pending", "pending"),
    ("a request that fails", "out-of-memory"),
    ("a trim behind a wait for the device", "trim"),
    ("learning a step of as many requests", "plan"),
    ("`leaks`", "leaks"),
    ("`check`, which stops the heap", "check"),
];

pub fn report(sh: &Shell) -> Result<()> {
    // This build takes the place of the ordinary one, so this section comes last.
    let program = build::program(sh, "devheap-bench", "hold-times")?;
    let mut table = Table::new("With 100,000 blocks", ["ms, all calls", "ms, longest hold (target: 1)"]);
    for (label, case) in CASES {
        eprintln!("Measuring {label}");
        let micros = least_of_rounds(|| {
            let figures = Figures::of(Command::new(&program).args(["holds", case]))?;
            Ok(vec![figures.get("call_micros")?, figures.get("longest_hold_micros")?])
        })?;
        table.row(label, [micros[0], micros[1]].map(|micros| format!("{:.2}", micros / 1e3)));
    }
    println!("## The lock\n");
    println!(
        "Thread CPU time, in a build that reads the clock at every lock and unlock. That slows the calls.\n"
    );
    println!("{table}");
    Ok(())
}
