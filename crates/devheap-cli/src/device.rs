//! Choosing and opening a backend. No other file names a real one.

use std::str::FromStr;
use std::sync::Arc;

use devheap::backend::DeviceBackend;
use devheap::host::HostDevice;
use devheap::sim::SimDevice;

use crate::status::{Failure, Result};
use crate::terminal::size;

/// Every simulated page costs host memory, so a simulated device has a largest size.
const MAX_SIMULATED_CAPACITY: u64 = 16 << 40;

/// The value of `--backend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backend {
    Sim,
    Host,
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, ordinal) = text.split_once(':').unwrap_or((text, "0"));
        let ordinal: u32 = ordinal.parse().map_err(|_| "expected a device number after the colon")?;
        match (name.to_ascii_lowercase().as_str(), ordinal) {
            ("sim", 0) => Ok(Self::Sim),
            ("host", 0) => Ok(Self::Host),
            ("sim" | "host", _) => Err(format!("the {name} backend has only device 0")),
            ("cuda" | "xpu" | "vulkan", _) => {
                Err(format!("this build lacks the {name} backend; it has sim and host"))
            }
            _ => Err("expected sim, host, cuda, xpu or vulkan".into()),
        }
    }
}

impl Backend {
    /// Opens a fresh device. The other arguments shape a simulated one; a real one is as it is.
    pub(crate) fn open(self, capacity: Option<u64>, virtual_memory: bool, contents: bool) -> Result<Device> {
        match self {
            Self::Sim => {
                let builder = SimDevice::builder().virtual_memory(virtual_memory).contents(contents);
                match capacity {
                    None => Ok(Device::Simulated(builder.build())),
                    Some(bytes @ ..=MAX_SIMULATED_CAPACITY) => {
                        Ok(Device::Simulated(builder.capacity(bytes).build()))
                    }
                    Some(_) => Err(Failure::BadInput(format!(
                        "--capacity is past the simulator's limit of {}",
                        size(MAX_SIMULATED_CAPACITY)
                    ))),
                }
            }
            Self::Host => Ok(Device::Real(HostDevice::new()?)),
        }
    }

    /// How many bytes blocks can be filled with, if they would come out of this machine's own memory.
    pub(crate) fn room_for_contents(self) -> Option<u64> {
        match self {
            Self::Sim | Self::Host => Some(available_host_memory()),
        }
    }
}

fn available_host_memory() -> u64 {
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
