//! Objects by the number in their handle.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use devheap_backend::internal::lock;
use devheap_backend::{BackendError, Result};

/// No number is issued twice, so a stale handle is an error and never another object.
pub(crate) struct Table<T> {
    objects: Mutex<HashMap<u64, Arc<T>>>,
    next: AtomicU64,
}

impl<T> Table<T> {
    /// Numbers start at 1, since the span of an empty buffer names region 0.
    pub fn new() -> Self {
        Self { objects: Mutex::default(), next: AtomicU64::new(1) }
    }

    pub fn insert(&self, object: T) -> u64 {
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        lock(&self.objects).insert(number, Arc::new(object));
        number
    }

    pub fn get(&self, number: u64) -> Result<Arc<T>> {
        lock(&self.objects).get(&number).cloned().ok_or_else(|| unknown_handle(number))
    }

    pub fn remove(&self, number: u64) -> Result<Arc<T>> {
        lock(&self.objects).remove(&number).ok_or_else(|| unknown_handle(number))
    }
}

pub(crate) fn unknown_handle(number: u64) -> BackendError {
    BackendError::Failed { call: "looking up a handle", reason: format!("{number} is not this device's") }
}
