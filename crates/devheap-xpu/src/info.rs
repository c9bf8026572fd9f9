//! What a device is, and its limits.

use devheap_backend::{DeviceInfo, Result};

use crate::api::Attribute;
use crate::memory::ALIGNMENT;
use crate::runtime::{Runtime, call};

/// Before KL3, main memory is cut into regions of at most 4 GiB, which no allocation may cross. The driver
/// keeps part of some regions for itself.
const LARGEST_SEGMENT_IN_A_REGION: u64 = 3 << 30;

pub fn describe(runtime: &Runtime) -> Result<DeviceInfo> {
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: it writes one 64-bit integer.
        unsafe { call!(runtime, xpu_device_get_attr(&mut value, attribute, runtime.device())) }
            .map(|()| value)
    };
    let model = attribute(Attribute::Model)?;
    let (family, max_segment_size) = match model {
        0..2 => ("KL1", LARGEST_SEGMENT_IN_A_REGION),
        2..300 => ("KL2", LARGEST_SEGMENT_IN_A_REGION),
        300..600 => ("KL3", u64::MAX),
        _ => ("XPU", u64::MAX),
    };
    let api = runtime.api();
    let suffix = if api.is_standin { " stand-in" } else { "" };
    let name = format!("Kunlunxin {family}{suffix} (model {model})");

    let mut info = DeviceInfo::new("xpu", name, attribute(Attribute::MainCapacity)?);
    info.number = runtime.device().try_into().ok();
    info.driver_version = versions(runtime)?;
    info.is_emulated = api.is_standin || runtime.is_simulator()?;
    (info.alignment, info.segment_granularity) = (ALIGNMENT, ALIGNMENT);
    info.max_segment_size = max_segment_size;
    info.asynchronous_copies = api.xpu_memcpy_async.is_some();
    // A blocking copy is made in its turn. Nothing says when XRE5's queued copy reads the host's bytes.
    info.chained_copies = !info.asynchronous_copies;
    Ok(info)
}

fn versions(runtime: &Runtime) -> Result<String> {
    let (mut driver, mut library) = ((0, 0), (0, 0));
    // SAFETY: each writes two integers.
    unsafe {
        call!(runtime, xpu_get_driver_version(&mut driver.0, &mut driver.1))?;
        call!(runtime, xpu_get_runtime_version(&mut library.0, &mut library.1))?;
    }
    Ok(format!("{}.{} (runtime {}.{})", driver.0, driver.1, library.0, library.1))
}
