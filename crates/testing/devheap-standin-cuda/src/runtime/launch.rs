//! What nvcc's generated code calls. No device code is loaded, and a launch touches no memory.

use std::cell::Cell;

use devheap_standin_core::{In, Out, Outcome, Work};

use super::{bind, call};
use crate::codes::INVALID_VALUE;
use crate::device::MAX_THREADS_PER_BLOCK;
use crate::{State, stream};

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Dim3([u32; 3]);

/// The leading fields of `cudaLaunchConfig_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Configuration {
    grid: Dim3,
    block: Dim3,
    shared_bytes: usize,
    stream: u64,
}

/// The leading fields of `cudaFuncAttributes`.
#[derive(Clone, Copy)]
#[repr(C)]
struct FunctionAttributes {
    static_memory: [usize; 3],
    max_threads_per_block: i32,
    registers: i32,
    ptx_and_binary_versions: [i32; 2],
}

thread_local!(static PUSHED: Cell<Configuration> = Cell::default());

fn launch(state: &mut State, handle: u64) -> Outcome {
    bind(state)?;
    let stream = stream::find_current(state, handle)?;
    stream::queue(state, stream, Work::new(Vec::new(), |_| ()))
}

// These run while libraries load and unload, and so stay away from the driver.
no_ops!(__cudaRegisterFatBinaryEnd, __cudaRegisterFunction, __cudaRegisterVar, __cudaUnregisterFatBinary);

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(image: u64) -> u64 {
    image
}

#[unsafe(no_mangle)]
extern "C" fn __cudaGetKernel(out: Out<u64>, function: u64) -> i32 {
    out.set(function).map_or(INVALID_VALUE, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared_bytes: usize, stream: u64) -> i32 {
    PUSHED.set(Configuration { grid, block, shared_bytes, stream });
    0
}

#[unsafe(no_mangle)]
extern "C" fn __cudaPopCallConfiguration(
    grid: Out<Dim3>,
    block: Out<Dim3>,
    shared_bytes: Out<usize>,
    stream: Out<u64>,
) -> i32 {
    let pushed = PUSHED.take();
    let stored = grid.set(pushed.grid).and(block.set(pushed.block));
    stored
        .and(shared_bytes.set(pushed.shared_bytes))
        .and(stream.set(pushed.stream))
        .map_or(INVALID_VALUE, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn __cudaLaunchKernel(_: u64, _: Dim3, _: Dim3, _: u64, _: usize, stream: u64) -> i32 {
    call("cudaLaunchKernel", |call| launch(call, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cudaLaunchKernel(_: u64, _: Dim3, _: Dim3, _: u64, _: usize, stream: u64) -> i32 {
    call("cudaLaunchKernel", |call| launch(call, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cudaLaunchKernelExC(configuration: In<Configuration>) -> i32 {
    call("cudaLaunchKernelExC", |call| launch(call, configuration.get()?.stream))
}

no_ops!(cudaFuncSetAttribute);

#[unsafe(no_mangle)]
extern "C" fn cudaFuncGetAttributes(out: Out<FunctionAttributes>) -> i32 {
    call("cudaFuncGetAttributes", |_| {
        out.set(FunctionAttributes {
            static_memory: [0; 3],
            max_threads_per_block: MAX_THREADS_PER_BLOCK,
            registers: 32,
            ptx_and_binary_versions: [80; 2],
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out: Out<i32>) -> i32 {
    call("cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags", |_| out.set(1))
}
