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
        let (ratio, bytes) = (many_ns / few_ns, many.get("bookkeeping_bytes_per_block")?);
        table.row(
            label,
            [format!("{few_ns:.1}"), format!("{many_ns:.1}"), format!("{ratio:.2}"), format!("{bytes:.1}")],
        );
    }

    println!("## Scaling\n");
    println!("A random block is freed and another allocated, so the number of live blocks stays put.");
    println!("The time includes fetching its `Buffer` from the caller's array. Bytes a block are all");
    println!("that the heap and the simulator hold from the system allocator, holes' records included,");
    println!("over 100,000 live blocks. The caller's array is not counted.\n");
    println!("{table}");
    Ok(())
}
