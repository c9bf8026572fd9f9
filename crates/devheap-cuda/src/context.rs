//! A context, who owns it, and how a thread is borrowed to call it.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUcontext, CUdevice, CUresult, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, DriverError};
use devheap_backend::internal::retry_once;
use devheap_backend::{BackendError, Result};

use crate::api::call;
use crate::library::{Driver, STUB_ADVICE};
use crate::status::Status;

#[derive(Debug)]
pub(crate) struct Context {
    pub driver: Driver,
    raw: CUcontext,
    ordinal: usize,
    device: CUdevice,
    /// Dropping it calls the driver, and makes it the thread's current context. `None` if cudarc, which loads a
    /// library by itself, has found a toolkit's stub. The backend needs nothing of cudarc's to work.
    cudarc: Option<ManuallyDrop<Arc<CudaContext>>>,
    ownership: Ownership,
}

// SAFETY: any thread may use a context's handle.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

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
        let (raw, ordinal, device) = (cudarc.cu_ctx(), cudarc.ordinal(), cudarc.cu_device());
        let cudarc = Some(ManuallyDrop::new(cudarc.clone()));
        Ok(Self { driver, raw, ordinal, device, cudarc, ownership: Ownership::Shared })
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
        let cudarc = unless_stub(&driver, unsafe { CudaContext::from_raw_context(ordinal, device, raw) })?;
        drop(thread);
        Ok(Self { driver, raw, ordinal, device, cudarc, ownership: Ownership::Borrowed })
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
            .and_then(|_thread| unless_stub(&driver, cudarc()))
            // Another context means that cudarc has loaded another copy of the driver, whose handles are not ours.
            .map(|cudarc| cudarc.filter(|cudarc| cudarc.cu_ctx() == raw))
            .inspect_err(|_| release_primary(&driver, device))?;
        Ok(Self { driver, raw, ordinal, device, cudarc, ownership: Ownership::Primary })
    }

    pub fn raw(&self) -> CUcontext {
        self.raw
    }

    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    pub fn device(&self) -> CUdevice {
        self.device
    }

    pub fn cudarc(&self) -> Result<&Arc<CudaContext>> {
        self.cudarc.as_deref().ok_or_else(cudarc_has_a_stub)
    }

    /// Readies this thread for calls, until the result is dropped.
    pub fn enter(&self) -> Result<Entered<'_>> {
        // SAFETY: the context lives as long as `self`.
        unsafe { Entered::new(&self.driver, self.raw) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if matches!(self.ownership, Ownership::Borrowed) {
            return;
        }
        // SAFETY: the context is still held.
        let Ok(mut thread) = (unsafe { Entered::new(&self.driver, self.raw) }) else { return };
        let last_handle = self.cudarc.take().map(ManuallyDrop::into_inner).and_then(Arc::into_inner);
        if last_handle.is_some() && matches!(self.ownership, Ownership::Shared) {
            // Destroying a context pops it.
            thread.has_pushed = false;
        }
        drop(last_handle);
        drop(thread);
        if matches!(self.ownership, Ownership::Primary) {
            release_primary(&self.driver, self.device);
        }
    }
}

fn release_primary(driver: &Driver, device: CUdevice) {
    // SAFETY: each caller holds one reference, and makes no call after this.
    let _ = retry_once(|| unsafe { call!(driver, cuDevicePrimaryCtxRelease_v2(device)) });
}

fn unless_stub(
    driver: &Driver,
    cudarc: Result<Arc<CudaContext>, DriverError>,
) -> Result<Option<ManuallyDrop<Arc<CudaContext>>>> {
    match cudarc {
        Ok(cudarc) => Ok(Some(ManuallyDrop::new(cudarc))),
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => Ok(None),
        Err(DriverError(code)) => driver.judge("cudarc's context", Status(code as u32)).map(|()| None),
    }
}

pub(crate) fn cudarc_has_a_stub() -> BackendError {
    BackendError::Unavailable(format!("the libcuda.so that cudarc loads {STUB_ADVICE}"))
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
            let _ = retry_once(|| unsafe { call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)) });
        }
        if self.has_pushed {
            let mut popped = ptr::null_mut();
            // SAFETY: the top of the thread's stack is what `new` pushed.
            let _ = retry_once(|| unsafe { call!(driver, cuCtxPopCurrent_v2(&mut popped)) });
        }
    }
}
