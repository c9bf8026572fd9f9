//! The `VkDevice`, and the one door through which it is called.

use std::any::Any;
use std::sync::OnceLock;

use ash::prelude::VkResult;
use ash::vk;
use devheap_backend::{BackendError, ForkWatch, Result};

/// Keeps a `VkDevice` alive.
pub(crate) type Owner = Box<dyn Any + Send + Sync>;

/// Every object holds this, so the device's owner goes only after the last of them.
pub(crate) struct Context {
    pub device: ash::Device,
    fork: ForkWatch,
    fatal: OnceLock<BackendError>,
    owner: Option<Owner>,
}

impl Context {
    pub fn new(device: ash::Device, owner: Option<Owner>) -> Self {
        Self { device, fork: ForkWatch::new(), fatal: OnceLock::new(), owner }
    }

    /// Fails in a forked child and once the device is lost. It comes before any lock.
    pub fn ensure_alive(&self) -> Result<()> {
        self.fork.check()?;
        self.fatal.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    pub fn has_forked(&self) -> bool {
        self.fork.has_forked()
    }

    /// Makes one call, unless an earlier one has shown that none can succeed.
    pub fn call<T>(&self, name: &'static str, call: impl FnOnce(&ash::Device) -> VkResult<T>) -> Result<T> {
        self.ensure_alive()?;
        let result = call(&self.device).map_err(|code| translate(name, code));
        result.inspect_err(|error| {
            if error.is_fatal() {
                self.abandon(error.clone());
            }
        })
    }

    /// Destroys an object, or leaks it if the driver must not be called.
    pub fn destroy(&self, destroy: impl FnOnce(&ash::Device)) {
        if self.ensure_alive().is_ok() {
            destroy(&self.device);
        }
    }

    /// Ends all calls to the driver.
    pub fn abandon(&self, cause: BackendError) {
        self.fatal.get_or_init(|| cause);
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // A device must not be destroyed before the objects that leaked.
        if self.ensure_alive().is_err() {
            std::mem::forget(self.owner.take());
        }
    }
}

pub(crate) fn translate(call: &'static str, code: vk::Result) -> BackendError {
    match code {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
        | vk::Result::ERROR_OUT_OF_HOST_MEMORY
        | vk::Result::ERROR_TOO_MANY_OBJECTS => BackendError::OutOfMemory,
        vk::Result::ERROR_DEVICE_LOST => BackendError::Lost(format!("{call} returned {code:?}")),
        _ => BackendError::Failed { call, reason: format!("{code:?}") },
    }
}
