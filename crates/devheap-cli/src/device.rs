//! Opening the device that `--backend` names.

use std::sync::Arc;

use devheap::backend::DeviceBackend;
use devheap::sim::SimDevice;
use devheap::{BackendKind, DeviceName};

use crate::status::{Failure, Result};
use crate::terminal::{self, size};

/// Every simulated page costs host memory, so a simulated device has a largest size.
const MAX_SIMULATED_CAPACITY: u64 = 16 << 40;

const SIMULATOR: DeviceName = DeviceName::new(BackendKind::Sim, 0);

/// Opens a fresh device. The last two arguments shape only a simulated one.
pub(crate) fn open(
    name: DeviceName,
    capacity: Option<u64>,
    virtual_memory: bool,
    contents: bool,
) -> Result<Device> {
    if name != SIMULATOR {
        return open_real(name, capacity).map(Device::Real);
    }
    let builder = SimDevice::builder().virtual_memory(virtual_memory).contents(contents);
    match capacity {
        None => Ok(Device::Simulated(builder.build())),
        Some(bytes @ ..=MAX_SIMULATED_CAPACITY) => Ok(Device::Simulated(builder.capacity(bytes).build())),
        Some(_) => Err(Failure::BadInput(format!(
            "--capacity is past the simulator's limit of {}",
            size(MAX_SIMULATED_CAPACITY)
        ))),
    }
}

/// A name that this build or a working driver does not know is bad usage. All else is the device's failure.
fn open_real(name: DeviceName, capacity: Option<u64>) -> Result<Arc<dyn DeviceBackend>> {
    capacity.map_or_else(|| name.open(), |bytes| name.open_for_budget(bytes)).map_err(|error| {
        let text = format!("cannot open {name}: {}", terminal::escaped(error));
        let past_the_last = name.backend.count().is_ok_and(|count| 0 < count && count <= name.ordinal);
        if past_the_last || !name.backend.is_in_this_build() {
            Failure::BadInput(text)
        } else {
            Failure::Broken(text)
        }
    })
}

/// How many more bytes this machine's own memory can hold.
pub(crate) fn available_host_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A container's own "free" figure leaves out its page cache, which it would give up.
    let in_container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(in_container.unwrap_or(u64::MAX))
}

/// An open device. The simulator has a clock to drive and a checker to ask.
pub(crate) enum Device {
    Simulated(Arc<SimDevice>),
    Real(Arc<dyn DeviceBackend>),
}

impl Device {
    pub(crate) fn backend(&self) -> Arc<dyn DeviceBackend> {
        match self {
            Self::Simulated(simulator) => simulator.clone(),
            Self::Real(backend) => backend.clone(),
        }
    }

    pub(crate) fn simulator(&self) -> Option<&SimDevice> {
        match self {
            Self::Simulated(simulator) => Some(simulator),
            Self::Real(_) => None,
        }
    }
}
