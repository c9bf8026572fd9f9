//! `devheap._native`: the Rust half of the Python package.

mod host;
mod installed;
mod torch_cpu;
mod torch_cuda;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    torch_cpu::register(module)?;
    torch_cuda::register(module)
}
