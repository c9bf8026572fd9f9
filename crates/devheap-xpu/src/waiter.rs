//! Learning of progress from a runtime that cannot be asked, only waited for.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use devheap_backend::{BackendError, Result};

use crate::marker::Marker;
use crate::runtime::Runtime;

/// The pauses between tries of a wait that fails. They add up to about a second.
const PAUSES: [Duration; 4] =
    [Duration::ZERO, Duration::from_millis(10), Duration::from_millis(100), Duration::from_secs(1)];

/// A thread that waits for one stream's markers in turn. Each stream has its own, so a stall delays no other.
///
/// Dropped, it detaches, and ends after its last marker.
#[derive(Debug)]
pub struct Waiter {
    markers: Sender<Arc<Marker>>,
    thread: JoinHandle<()>,
}

impl Waiter {
    pub fn start(runtime: Arc<Runtime>) -> Result<Self> {
        let (markers, queue) = channel::<Arc<Marker>>();
        let work = move || queue.into_iter().for_each(|marker| settle(&runtime, &marker));
        match thread::Builder::new().name("devheap-xpu".into()).spawn(work) {
            Ok(thread) => Ok(Self { markers, thread }),
            Err(error) => {
                Err(BackendError::Failed { call: "starting a waiter thread", reason: error.to_string() })
            }
        }
    }

    pub fn watch(&self, marker: Arc<Marker>) {
        self.markers.send(marker).expect("a waiter outlives its queue");
    }

    /// Blocks until every marker is settled and the thread has ended.
    pub fn finish(self) {
        drop(self.markers);
        _ = self.thread.join();
    }
}

fn settle(runtime: &Runtime, marker: &Marker) {
    let mut pauses = PAUSES.into_iter();
    while let Err(error) = marker.block_on_event() {
        match pauses.next() {
            Some(pause) if !error.is_fatal() => thread::sleep(pause),
            _ => {
                // With no proof to be had, nothing that the device was given is ever safe to reuse.
                runtime.give_up(BackendError::Lost(error.to_string()));
                return marker.abandon();
            }
        }
    }
}
