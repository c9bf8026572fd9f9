//! What can be changed about a stand-in, by a test or through the environment.

use std::time::Duration;

use crate::{Injection, Intercept};

const VARIABLE: &str = "DEVHEAP_STANDIN";

/// The adjustable properties of a stand-in.
#[derive(Debug)]
pub struct Settings {
    /// Bytes of memory on each device.
    pub capacity: u64,
    /// How long work sits in its stream before it may start.
    pub latency: Duration,
    /// CUDA: whether the devices support virtual memory.
    pub virtual_memory: bool,
    /// XPU: whether the devices are the vendor's simulator, which adds 64 to the current device.
    pub simulator: bool,
    /// While above zero, no stream starts any work.
    pub holds: usize,
    /// Failures still to come.
    pub injections: Vec<Injection>,
    /// Interceptions still to come.
    pub intercepts: Vec<Intercept>,
}

impl Settings {
    /// The defaults, changed by the comma-separated `name=value` pairs in the environment.
    pub(crate) fn from_environment() -> Self {
        let mut settings = Self {
            capacity: 16 << 30,
            latency: Duration::from_micros(200),
            virtual_memory: true,
            simulator: false,
            holds: 0,
            injections: Vec::new(),
            intercepts: Vec::new(),
        };
        for pair in std::env::var(VARIABLE).unwrap_or_default().split_terminator(',') {
            assert!(settings.apply(pair).is_some(), "{VARIABLE} has a bad setting: {pair:?}");
        }
        settings
    }

    fn apply(&mut self, pair: &str) -> Option<()> {
        match pair.split_once('=')? {
            ("capacity", bytes) => self.capacity = bytes.parse().ok()?,
            ("latency_us", micros) => self.latency = Duration::from_micros(micros.parse().ok()?),
            ("virtual_memory", on) => self.virtual_memory = on.parse().ok()?,
            ("simulator", on) => self.simulator = on.parse().ok()?,
            ("fail_call", value) => {
                let (skip, code) = value.split_once(':')?;
                self.injections.push(Injection {
                    function: None,
                    skip: skip.parse().ok()?,
                    code: code.parse().ok()?,
                });
            }
            _ => return None,
        }
        Some(())
    }
}
