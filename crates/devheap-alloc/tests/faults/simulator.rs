//! The sweep on the simulator, which fails calls of the backend trait.

use std::sync::Arc;

use devheap::backend::{BackendError, DeviceBackend};
use devheap::sim::{Call, SimDevice};

use crate::sweep::{Fault, Victim, for_each_fault, sweep};

for_each_fault!(with_pages, |fault| sweep(|| open(true), fault, &[]));
for_each_fault!(with_segments, |fault| sweep(|| open(false), fault, &["growable"]));

fn open(virtual_memory: bool) -> Arc<SimDevice> {
    SimDevice::builder().page_size(4096).contents(true).virtual_memory(virtual_memory).build()
}

impl Victim for Arc<SimDevice> {
    const IS_QUICK: bool = true;

    fn backend(&self) -> Arc<dyn DeviceBackend> {
        self.clone()
    }

    fn plant(&self, skip: u64, fault: Fault) {
        let error = match fault {
            Fault::Transient => BackendError::Failed { call: "a call", reason: "planted".into() },
            Fault::OutOfMemory => BackendError::OutOfMemory,
            Fault::Lost => BackendError::Lost("planted".into()),
        };
        self.fail_call(skip, error);
    }

    fn calls(&self) -> u64 {
        SimDevice::calls(self) - self.calls_of(Call::PageSize) - self.calls_of(Call::MaxRangeSize)
    }

    fn withdraw(&self) -> bool {
        self.clear_faults() == 0
    }

    fn close(self, was_lost: bool) {
        assert_eq!(self.hazards(), []);
        assert!(was_lost || self.outstanding().is_empty(), "{:?}", self.outstanding());
    }
}
