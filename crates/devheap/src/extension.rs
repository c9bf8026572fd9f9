//! What the backends' extension traits share.

use devheap_backend::BackendError;

use crate::{Buffer, Heap, Job, Result, Stream};

/// Keeps other crates from implementing the traits, so that they can gain methods.
pub trait Sealed {}

impl Sealed for Heap {}
impl Sealed for Stream {}
impl Sealed for Buffer {}
impl Sealed for Job<'_> {}

/// The device, or an error that names the `handles` which another backend's lacks.
pub(crate) fn required<'a, Device>(device: Option<&'a Device>, handles: &'static str) -> Result<&'a Device> {
    Ok(device.ok_or(BackendError::Unsupported(handles))?)
}
