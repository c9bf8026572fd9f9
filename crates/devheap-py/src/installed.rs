//! The heaps that serve this process.

use std::sync::{Mutex, PoisonError};

use devheap::Heap;

static HEAPS: Mutex<Vec<(String, Heap)>> = Mutex::new(Vec::new());

/// Adds a heap under its device's name, such as `cuda:0`. Any thread may call it, without the GIL.
pub fn add(name: &str, heap: &Heap) {
    HEAPS.lock().unwrap_or_else(PoisonError::into_inner).push((name.into(), heap.clone()));
}
