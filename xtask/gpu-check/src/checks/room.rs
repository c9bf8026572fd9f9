//! How much of a device's memory a check may take.

use std::any::Any;

use anyhow::Result;
use devheap::backend::DeviceBackend;
use devheap::cuda::CudaDevice;
use devheap::cuda::cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED;

/// An emulated device's memory is the host's.
pub const EMULATED_ROOM: u64 = 256 << 20;

pub fn as_cuda(device: &dyn DeviceBackend) -> Option<&CudaDevice> {
    (device as &dyn Any).downcast_ref()
}

/// Whether the driver simply refuses once the device is full. Others may go on into the host's memory, as an
/// integrated GPU does from the start. On the CUDA stand-in, memory costs nothing until it is written.
pub fn can_be_filled(device: &dyn DeviceBackend) -> Result<bool> {
    let Some(cuda) = as_cuda(device) else { return Ok(false) };
    match cuda.try_context() {
        Ok(context) => Ok(context.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? == 0),
        // cudarc has loaded a toolkit's stub, and cannot ask. NVIDIA's integrated GPUs come with Arm processors.
        Err(_) => Ok(cfg!(target_arch = "x86_64")),
    }
}

pub fn free_bytes(device: &dyn DeviceBackend) -> Result<u64> {
    Ok(device.available_bytes()?.unwrap_or(device.info().capacity))
}

/// The most that a check may take now.
pub fn room(device: &dyn DeviceBackend) -> Result<u64> {
    let free = free_bytes(device)?;
    Ok(match (can_be_filled(device)?, device.info().is_emulated) {
        (true, _) => free,
        (false, true) => free.min(EMULATED_ROOM),
        (false, false) => free / 4,
    })
}
