//! The programs in `ci/compat/programs`, a workspace of their own that sees devheap as its users do.

use anyhow::{Result, ensure};
use devheap_standin::Library;
use xshell::{Shell, cmd};

use crate::{build, drivers};

const WORKSPACE: &str = "ci/compat/programs";

/// Runs each program on the CUDA stand-in and on the shell's Vulkan driver, under the validation layer.
pub fn test(sh: &Shell) -> Result<()> {
    let path = drivers::library_path_with(sh, &[Library::Cuda])?;
    let _workspace = sh.push_dir(WORKSPACE);
    let programs = build::executables(cmd!(sh, "cargo build --locked"))?;
    ensure!(!programs.is_empty(), "{WORKSPACE} has no program");
    for program in programs {
        let output = cmd!(sh, "{program}")
            .env("LD_LIBRARY_PATH", &path)
            .env("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
            .env("VK_KHRONOS_VALIDATION_VALIDATE_SYNC", "true")
            .read()?;
        // The layer only prints what it finds.
        ensure!(!output.contains("Validation Error"), "{} misuses Vulkan:\n{output}", program.display());
    }
    Ok(())
}

pub fn lint(sh: &Shell) -> Result<()> {
    let _workspace = sh.push_dir(WORKSPACE);
    cmd!(sh, "cargo fmt --check").run()?;
    Ok(cmd!(sh, "cargo clippy --locked --no-deps -- -D warnings").run()?)
}
