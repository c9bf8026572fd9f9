//! `devheap._native`: the Rust half of the Python package.

mod api;
mod host;
mod installed;
mod numpy;
mod recording;
mod system;
mod torch_cpu;
mod torch_cuda;

use std::io::Write;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    log_to_stderr();
    installed::prepare();
    api::register(module)?;
    numpy::register(module)?;
    torch_cpu::register(module)?;
    torch_cuda::register(module)
}

/// Not through Python's `logging`: the heaps are called without the GIL.
fn log_to_stderr() {
    _ = env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("warn"))
        // A message may quote a driver.
        .format(|out, record| {
            writeln!(out, "[{} {}] {}", record.level(), record.target(), devheap_cli::escaped(record.args()))
        })
        .try_init();
}
