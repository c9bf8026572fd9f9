//! Modules and launches. A module's text only says which names exist; Rust functions play the kernels.

use std::ffi::c_char;
use std::thread;
use std::time::Duration;

use devheap_standin_core::{
    Failure, In, Kernel, Launch, Out, Outcome, Parameter, entry_points, require, violation,
};

use crate::codes::{INVALID_HANDLE, INVALID_IMAGE, NOT_FOUND};
use crate::context::{self, Context};
use crate::device::MAX_THREADS_PER_BLOCK;
use crate::{State, stream};

pub(crate) struct Module {
    pub(crate) context: Context,
    text: String,
}

#[derive(Clone)]
pub(crate) struct Function {
    pub(crate) context: Context,
    module: u64,
    name: String,
}

/// `add_one(float* out, const float* in, unsigned n)`, with one element for each thread.
fn add_one() -> Kernel {
    Kernel::new(&[Parameter::Pointer, Parameter::Pointer, Parameter::Value(4)], |launch, memory| {
        let count = launch.integer(2).min(launch.threads()) as usize;
        let mut values = memory.read(launch.integer(1), count * size_of::<f32>());
        for value in values.as_chunks_mut().0 {
            *value = (f32::from_le_bytes(*value) + 1.0).to_le_bytes();
        }
        memory.write(launch.integer(0), &values);
    })
}

/// `spin(unsigned long long* count, unsigned long long nanoseconds)`, which adds one to the count after that time.
fn spin() -> Kernel {
    Kernel::new(&[Parameter::Pointer, Parameter::Value(8)], |launch, memory| {
        thread::sleep(Duration::from_nanos(launch.integer(1)));
        let mut count = [0; 8];
        memory.read_into(launch.integer(0), &mut count);
        memory.write(launch.integer(0), &u64::from_le_bytes(count).wrapping_add(1).to_le_bytes());
    })
}

fn kernel(state: &State, name: &str) -> Outcome<Kernel> {
    let kernel = state.kernels.get(name).cloned().or_else(|| match name {
        "add_one" => Some(add_one()),
        "spin" => Some(spin()),
        _ => None,
    });
    kernel.ok_or_else(|| violation(NOT_FOUND, format!("no test has registered the kernel {name:?}")))
}

fn load(state: &mut State, out: Out<u64>, image: In<c_char>) -> Outcome {
    let (context, text) = (context::current(state)?, image.text()?);
    if text.is_empty() {
        return Err(Failure::Code(INVALID_IMAGE));
    }
    out.set(state.vendor.modules.insert(Module { context, text }))
}

entry_points! {
    fn cuModuleLoadData(call, out: Out<u64>, image: In<c_char>) {
        load(call, out, image)
    }

    fn cuModuleLoadDataEx(call, out: Out<u64>, image: In<c_char>, _count: u32, _options: u64, _values: u64) {
        load(call, out, image)
    }

    fn cuModuleUnload(call, handle: u64) {
        let owner = call.vendor.modules.get(handle)?.context;
        context::require_current(call, owner.id, "module")?;
        call.vendor.functions.remove_where(|function| function.module == handle);
        call.vendor.modules.remove(handle).map(drop)
    }

    fn cuModuleGetFunction(call, out: Out<u64>, module: u64, name: In<c_char>) {
        context::current(call)?;
        let name = name.text()?;
        let Module { context, text } = call.vendor.modules.get(module)?;
        if !text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name) {
            return Err(Failure::Code(NOT_FOUND));
        }
        let function = Function { context: *context, module, name };
        out.set(call.vendor.functions.insert(function))
    }

    fn cuLaunchKernel(
        call, function: u64, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        _shared_bytes: u32, handle: u64, arguments: In<In<u8>>, extra: In<u64>,
    ) {
        let stream = stream::find_current(call, handle)?;
        let function = call.vendor.functions.get(function)?.clone();
        if function.context != stream.context {
            return Err(violation(INVALID_HANDLE, "the function belongs to another context than the stream"));
        }
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let threads: u128 = block.into_iter().map(u128::from).product();
        require(!grid.contains(&0) && (1..=MAX_THREADS_PER_BLOCK as u128).contains(&threads), "the grid or block is invalid")?;
        require(extra.is_null(), "packed arguments are not modelled")?;
        let kernel = kernel(call, &function.name)?;
        let pointers = arguments.array(kernel.parameters().len())?;
        let arguments = kernel.parameters().iter().zip(pointers).map(|(parameter, pointer)| match *parameter {
            Parameter::Pointer => pointer.array(size_of::<u64>()),
            Parameter::Value(size) => pointer.array(size),
        });
        let launch = Launch { grid, block, arguments: arguments.collect::<Outcome<_>>()? };
        stream::queue(call, stream, kernel.launch(launch))
    }
}
