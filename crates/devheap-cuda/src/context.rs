//! A context, who owns it, and how a thread is borrowed to call it.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUcontext, CUdevice, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, DriverError};
use devheap_backend::{BackendError, Result};

use crate::api::call;
use crate::library::Driver;
use crate::status::Status;

#[derive(Debug)]
pub(crate) struct Context {
    pub driver: Driver,
    /// Dropping it calls the driver, and makes it the thread's current context.
    cudarc: ManuallyDrop<Arc<CudaContext>>,
    ownership: Ownership,
}

#[derive(Clone, Copy, Debug)]
enum Ownership {
    /// The device's primary context, retained once more than cudarc has, so that it outlasts cudarc's drop.
    Primary,
    /// A context that cudarc created, and destroys with its last handle.
    Shared,
    /// The caller's. cudarc has no handle that borrows, so the one made for it is never dropped.
    Borrowed,
}

impl Context {
    pub fn primary(driver: Driver, ordinal: usize) -> Result<Self> {
        Self::retain_primary(driver, ordinal, || CudaContext::new(ordinal))
    }

    pub fn share(driver: Driver, cudarc: &Arc<CudaContext>) -> Result<Self> {
        if cudarc.is_primary() {
            return Self::retain_primary(driver, cudarc.ordinal(), || Ok(cudarc.clone()));
        }
        Ok(Self { driver, cudarc: ManuallyDrop::new(cudarc.clone()), ownership: Ownership::Shared })
    }

    /// # Safety
    ///
    /// The context is null, or outlives the result and every cudarc handle taken from it.
    pub unsafe fn borrow(driver: Driver, raw: CUcontext) -> Result<Self> {
        if raw.is_null() {
            return Err(BackendError::Unavailable("cannot adopt a null CUDA context".into()));
        }
        // SAFETY: the caller's promise.
        let thread = unsafe { Entered::new(&driver, raw) }?;
        let mut device = 0;
        // SAFETY: it only writes the device.
        unsafe { call!(driver, cuCtxGetDevice(&mut device)) }?;
        let mut ordinal = 0;
        while driver.device(ordinal)? != device {
            ordinal += 1;
        }
        // SAFETY: the context is this device's, and `Ownership::Borrowed` keeps cudarc from destroying it.
        let cudarc = unsafe { CudaContext::from_raw_context(ordinal, device, raw) };
        let cudarc = ManuallyDrop::new(cudarc.map_err(|error| translate(&driver, error))?);
        drop(thread);
        Ok(Self { driver, cudarc, ownership: Ownership::Borrowed })
    }

    fn retain_primary(
        driver: Driver,
        ordinal: usize,
        cudarc: impl FnOnce() -> Result<Arc<CudaContext>, DriverError>,
    ) -> Result<Self> {
        let (device, mut raw) = (driver.device(ordinal)?, ptr::null_mut());
        // SAFETY: it only writes the context.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        // SAFETY: the context was just retained.
        let cudarc = unsafe { Entered::new(&driver, raw) }
            .and_then(|_thread| cudarc().map_err(|error| translate(&driver, error)))
            .inspect_err(|_| release_primary(&driver, device))?;
        Ok(Self { driver, cudarc: ManuallyDrop::new(cudarc), ownership: Ownership::Primary })
    }

    pub fn cudarc(&self) -> &Arc<CudaContext> {
        &self.cudarc
    }

    /// Readies this thread for calls, until the result is dropped.
    pub fn enter(&self) -> Result<Entered<'_>> {
        // SAFETY: the context lives as long as `self`.
        unsafe { Entered::new(&self.driver, self.cudarc.cu_ctx()) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if matches!(self.ownership, Ownership::Borrowed) {
            return;
        }
        let device = self.cudarc.cu_device();
        // SAFETY: the context is still held.
        let Ok(mut thread) = (unsafe { Entered::new(&self.driver, self.cudarc.cu_ctx()) }) else { return };
        // SAFETY: the field is not used again.
        let last_handle = Arc::into_inner(unsafe { ManuallyDrop::take(&mut self.cudarc) });
        if last_handle.is_some() && matches!(self.ownership, Ownership::Shared) {
            // Destroying a context pops it.
            thread.has_pushed = false;
        }
        drop(last_handle);
        drop(thread);
        if matches!(self.ownership, Ownership::Primary) {
            release_primary(&self.driver, device);
        }
    }
}

fn release_primary(driver: &Driver, device: CUdevice) {
    // SAFETY: each caller holds one reference, and makes no call after this.
    let _ = twice(|| unsafe { call!(driver, cuDevicePrimaryCtxRelease_v2(device)) });
}

fn translate(driver: &Driver, error: DriverError) -> BackendError {
    let judged = driver.judge("cudarc's context", Status(error.0 as u32));
    judged.err().unwrap_or(BackendError::Unsupported("cudarc's context"))
}

/// Gives a call that undoes another a second try, since a failed call has changed nothing.
pub(crate) fn twice(mut call: impl FnMut() -> Result<()>) -> Result<()> {
    call().or_else(|_| call())
}

/// A thread on which the context is current, and which no graph capture elsewhere forbids to allocate, free,
/// query or wait. Dropping it gives the thread its own context and capture mode back.
pub(crate) struct Entered<'a> {
    driver: &'a Driver,
    has_pushed: bool,
    own_mode: Option<CUstreamCaptureMode>,
}

impl<'a> Entered<'a> {
    /// # Safety
    ///
    /// The context is alive.
    unsafe fn new(driver: &'a Driver, context: CUcontext) -> Result<Self> {
        const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let mut thread = Self { driver, has_pushed: false, own_mode: None };
        let (mut current, mut mode) = (ptr::null_mut(), RELAXED);
        // SAFETY: the context is alive, and these change only this thread's state, which `drop` restores.
        unsafe {
            call!(driver, cuCtxGetCurrent(&mut current))?;
            if current != context {
                call!(driver, cuCtxPushCurrent_v2(context))?;
                thread.has_pushed = true;
            }
            call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode))?;
        }
        thread.own_mode = (mode != RELAXED).then_some(mode);
        Ok(thread)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the context is current.
        unsafe { call!(self, cuCtxSynchronize()) }
    }
}

impl Deref for Entered<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for Entered<'_> {
    /// The calls in between have had their effect, so a failure here is nobody's to handle.
    fn drop(&mut self) {
        let driver = self.driver;
        if let Some(mut mode) = self.own_mode {
            // SAFETY: it only swaps the thread's mode.
            let _ = twice(|| unsafe { call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)) });
        }
        if self.has_pushed {
            let mut popped = ptr::null_mut();
            // SAFETY: the top of the thread's stack is what `new` pushed.
            let _ = twice(|| unsafe { call!(driver, cuCtxPopCurrent_v2(&mut popped)) });
        }
    }
}
