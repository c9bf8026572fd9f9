//! A NumPy loop that makes large temporaries, on NumPy's allocator and on devheap.

use std::process::Command;

use anyhow::Result;
use xshell::Shell;

use super::contender::Figures;
use super::speed::least_of_rounds;
use super::table::Table;
use crate::python;

const ARRAY_MIB: [u32; 5] = [1, 4, 16, 64, 256];

pub fn report(sh: &Shell) -> Result<()> {
    let (python, package) = (python::interpreter(sh)?, python::release_package_path(sh)?);
    let script = sh.current_dir().join("xtask/numpy_loop.py");
    let mut table = Table::new("Array", ["NumPy, ms", "devheap, ms", "Ratio (target: 1)"]);
    for mib in ARRAY_MIB {
        eprintln!("Measuring NumPy with arrays of {mib} MiB");
        let time = |allocator: &str| {
            let mut command = Command::new(&python);
            command.arg(&script).args([allocator, &mib.to_string()]).env("PYTHONPATH", &package);
            Figures::of(&mut command)?.get("millis_per_step")
        };
        let millis = least_of_rounds(|| ["numpy", "devheap"].into_iter().map(time).collect())?;
        let cells = [millis[0], millis[1], millis[1] / millis[0]].map(|figure| format!("{figure:.2}"));
        table.row(&format!("{mib} MiB"), cells);
    }

    println!("## NumPy\n");
    println!("Time per step of a loop in the manner of Adam, whose temporaries are as large as its arrays.");
    println!("This is real memory, so the time includes the kernel's page faults.\n");
    println!("{table}");
    Ok(())
}
