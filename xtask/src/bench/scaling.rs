//! How time and bookkeeping grow with the number of live blocks.

use std::process::Command;

use anyhow::Result;

use super::contender::{Figures, Programs};
use super::table::Table;

pub fn report(programs: &Programs) -> Result<()> {
    let headings =
        ["ns, 1,000 blocks", "ns, 100,000 blocks", "Ratio (target: 3)", "Bytes a block (target: 128)"];
    let mut table = Table::new("Pattern", headings);
    for (label, pattern) in [("random sizes", "random-sizes"), ("holes of one size", "equal-holes")] {
        eprintln!("Measuring {label}");
        let with = |blocks| Figures::of(Command::new(&programs.bench).args(["scaling", pattern, blocks]));
        let (few, many) = (with("1000")?, with("100000")?);
        let (few_ns, many_ns) = (few.get("ns_per_op")?, many.get("ns_per_op")?);
        let figures = [few_ns, many_ns, many_ns / few_ns, many.get("bookkeeping_bytes_per_block")?];
        table.row(label, figures.map(|figure| format!("{figure:.1}")));
    }

    println!("## Scaling\n");
    println!(
        "devheap frees a block chosen at random and allocates another, so the number of live blocks stays put."
    );
    println!(
        "Bytes a block are all that the heap and the simulator hold from the system allocator, holes' records"
    );
    println!("included, over 100,000 live blocks. The caller's `Buffer` handles are not counted.\n");
    println!("{table}");
    Ok(())
}
