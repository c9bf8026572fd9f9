//! How time and bookkeeping grow with the number of live blocks.

use std::process::Command;

use anyhow::Result;

use super::contender::{Figures, Programs};
use super::speed::least_of_rounds;
use super::table::Table;

pub fn report(programs: &Programs) -> Result<()> {
    let headings = [
        "ns, 1,000 blocks",
        "ns, 100,000 blocks",
        "Ratio (target: 3)",
        "Ratio with cold handles",
        "Bytes a block (target: 128)",
    ];
    let mut table = Table::new("Pattern", headings);
    for (label, pattern) in [("random sizes", "random-sizes"), ("holes of one size", "equal-holes")] {
        eprintln!("Measuring {label}");
        let with =
            |args: &[&str]| Figures::of(Command::new(&programs.bench).args(["scaling", pattern]).args(args));
        let cases: [&[&str]; 4] =
            [&["1000"], &["100000"], &["1000", "--cold-handles"], &["100000", "--cold-handles"]];
        let ns = least_of_rounds(|| cases.iter().map(|args| with(args)?.get("ns_per_op")).collect())?;
        let bytes = with(cases[1])?.get("bookkeeping_bytes_per_block")?;
        let ratio = |few: f64, many: f64| format!("{:.2}", many / few);
        let [few, many, bytes] = [ns[0], ns[1], bytes].map(|figure| format!("{figure:.1}"));
        table.row(label, [few, many, ratio(ns[0], ns[1]), ratio(ns[2], ns[3]), bytes]);
    }

    println!("## Scaling\n");
    println!("A random block is freed and another allocated, so the number of live blocks stays put.");
    println!(
        "With cold handles, the time includes the caller's own cache miss on the `Buffer` in its array."
    );
    println!("Bytes a block are all that the heap and the simulator hold from the system allocator, holes'");
    println!("records included, over 100,000 live blocks. The caller's array is not counted.\n");
    println!("{table}");
    Ok(())
}
