//! Streams, created or adopted. A handle is the address of a boxed [`Stream`], so finding one takes no lock,
//! and the driver may reuse its own handles as it likes.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUstream, CUstream_flags, CUstreamCaptureStatus};
use devheap_backend::internal::lock;
use devheap_backend::{BackendError, Result, StreamHandle};

use crate::api::call;
use crate::context::{Context, Entered, cudarc_has_a_stub};
use crate::status::Status;

/// `CU_STREAM_LEGACY`, which null also means here.
const LEGACY: CUstream = ptr::without_provenance_mut(1);
/// `CU_STREAM_PER_THREAD`, which names another stream on every thread.
pub const PER_THREAD: CUstream = ptr::without_provenance_mut(2);

#[derive(Debug)]
pub(crate) struct Stream {
    raw: CUstream,
    /// Dropping an adopted one may call the driver. `None` if the context has no cudarc handle.
    cudarc: ManuallyDrop<Option<Arc<CudaStream>>>,
    origin: Origin,
    /// Whether its work may join a capture.
    is_declared: AtomicBool,
}

// SAFETY: any thread may use a stream's handle.
unsafe impl Send for Stream {}
// SAFETY: as for `Send`.
unsafe impl Sync for Stream {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    Created,
    Adopted,
    /// The per-thread default streams, reached through the legacy stream. Whatever is queued there, from any
    /// thread, runs after their earlier work and before their later work.
    PerThread,
}

impl Stream {
    pub fn create(context: &Context, priority: i32) -> Result<Self> {
        let (driver, mut raw) = (context.enter()?, ptr::null_mut());
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call only writes the stream, which `release` destroys.
        unsafe {
            call!(driver, cuStreamCreateWithPriority(&mut raw, flags, priority))?;
            Ok(Self::wrap(context, raw, Origin::Created))
        }
    }

    /// # Safety
    ///
    /// The stream outlives the result.
    pub unsafe fn borrow(context: &Context, raw: CUstream) -> Result<Self> {
        context.driver.ensure_alive()?;
        // SAFETY: the caller's promise, and the default streams live as long as the context.
        unsafe {
            if raw == PER_THREAD {
                return Ok(Self::wrap(context, LEGACY, Origin::PerThread));
            }
            if !is_legacy(raw) && !belongs_to(context, raw)? {
                return Err(foreign_stream());
            }
            Ok(Self::wrap(context, raw, Origin::Adopted))
        }
    }

    pub fn share(context: &Context, stream: &Arc<CudaStream>) -> Result<Self> {
        context.driver.ensure_alive()?;
        let raw = stream.cu_stream();
        // A default stream's handle does not say whose it is.
        let is_default = is_legacy(raw) || raw == PER_THREAD;
        // SAFETY: cudarc's handle keeps the stream alive.
        if stream.context().cu_ctx() != context.raw() && (is_default || !unsafe { belongs_to(context, raw) }?)
        {
            return Err(foreign_stream());
        }
        if raw == PER_THREAD {
            // SAFETY: the default streams live as long as the context.
            return unsafe { Self::borrow(context, PER_THREAD) };
        }
        Ok(Self::new(raw, Some(stream.clone()), Origin::Adopted))
    }

    /// # Safety
    ///
    /// The stream is the context's, and outlives the result.
    unsafe fn wrap(context: &Context, raw: CUstream, origin: Origin) -> Self {
        // SAFETY: the caller's promise.
        Self::new(
            raw,
            context.cudarc().ok().map(|cudarc| unsafe { cudarc.wrap_borrowed_stream(raw) }),
            origin,
        )
    }

    fn new(raw: CUstream, cudarc: Option<Arc<CudaStream>>, origin: Origin) -> Self {
        Self { raw, cudarc: ManuallyDrop::new(cudarc), origin, is_declared: AtomicBool::new(false) }
    }

    pub fn into_handle(self) -> StreamHandle {
        StreamHandle(Box::into_raw(Box::new(self)) as u64)
    }

    /// # Safety
    ///
    /// The handle is from [`Self::into_handle`], and is not released during `'a`.
    pub unsafe fn of<'a>(handle: StreamHandle) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*(handle.0 as *const Self) }
    }

    /// # Safety
    ///
    /// The handle is from [`Self::into_handle`], and is not used again if this succeeds.
    pub unsafe fn release(driver: &Entered<'_>, handle: StreamHandle, lingering: &Lingering) -> Result<()> {
        // SAFETY: the caller's promise. The box stays the handle's until nothing can fail.
        let mut stream = ManuallyDrop::new(unsafe { Box::from_raw(handle.0 as *mut Self) });
        let is_in_use = stream.origin == Origin::Created && !stream.destroy_if_unused(driver)?;
        let stream = *ManuallyDrop::into_inner(stream);
        lingering.destroy_unused(driver);
        if is_in_use {
            lock(&lingering.0).push(stream);
        } else {
            drop(ManuallyDrop::into_inner(stream.cudarc));
        }
        Ok(())
    }

    /// Destroys a created stream, unless the caller still has a cudarc handle of it.
    fn destroy_if_unused(&mut self, driver: &Entered<'_>) -> Result<bool> {
        if self.cudarc.as_mut().is_some_and(|cudarc| Arc::get_mut(cudarc).is_none()) {
            return Ok(false);
        }
        // SAFETY: nobody else can reach the stream, and the driver lets its work run to the end.
        unsafe { call!(driver, cuStreamDestroy_v2(self.raw)) }.map(|()| true)
    }

    pub fn cudarc(&self) -> Result<&Arc<CudaStream>> {
        self.cudarc.as_ref().ok_or_else(cudarc_has_a_stub)
    }

    pub fn raw(&self) -> CUstream {
        self.raw
    }

    /// Whether work may be queued elsewhere than on [`Self::raw`], where only a marker is sure to cover it.
    pub fn is_per_thread(&self) -> bool {
        self.origin == Origin::PerThread
    }

    pub fn is_idle(&self, driver: &Entered<'_>) -> Result<bool> {
        if self.is_per_thread() || self.is_capturing(driver)? {
            return Ok(false);
        }
        // SAFETY: the stream lives as long as `self`.
        driver.judge_query("cuStreamQuery", unsafe { (driver.api.cuStreamQuery)(self.raw()) })
    }

    /// The stream, unless it is being captured. A call would then spoil the capture, or join a graph that runs
    /// where no marker covers it.
    pub fn outside_capture(&self, driver: &Entered<'_>, call: &'static str) -> Result<CUstream> {
        if self.is_capturing(driver)? {
            return Err(BackendError::Failed {
                call,
                reason: "the stream is being captured into a graph".into(),
            });
        }
        Ok(self.raw())
    }

    pub fn declare_capture(&self, is_capturing: bool) -> Result<()> {
        if is_capturing && is_legacy(self.raw()) {
            return Err(BackendError::Unsupported("capturing a default stream"));
        }
        self.is_declared.store(is_capturing, Relaxed);
        Ok(())
    }

    /// The stream, for work that may join a capture that was declared, and no other.
    pub fn for_work(&self, driver: &Entered<'_>, call: &'static str) -> Result<CUstream> {
        if self.is_declared.load(Relaxed) { Ok(self.raw()) } else { self.outside_capture(driver, call) }
    }

    /// The stream, for a call that makes it part of a capture.
    pub fn for_joining(&self, call: &'static str) -> Result<CUstream> {
        if !self.is_declared.load(Relaxed) {
            let reason =
                "the marker was captured into a graph, and no capture is declared on the stream".into();
            return Err(BackendError::Failed { call, reason });
        }
        Ok(self.raw())
    }

    /// Whether what is queued now goes into a graph, by the caller's leave.
    pub fn is_in_declared_capture(&self, driver: &Entered<'_>) -> Result<bool> {
        Ok(self.is_declared.load(Relaxed) && self.is_capturing(driver)?)
    }

    /// The driver's number for the capture that the stream is in, or 0 for one that is spoilt.
    pub fn capture_id(&self, driver: &Entered<'_>) -> Result<Option<u64>> {
        if is_legacy(self.raw()) {
            return Ok(None);
        }
        let ask = driver.optional.capture_info.ok_or(BackendError::Unsupported("telling captures apart"))?;
        let (mut capture, mut id) = (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
        driver.ensure_alive()?;
        // SAFETY: the stream lives as long as `self`, and the results that are not wanted may be null.
        let status = unsafe {
            ask(self.raw(), &mut capture, &mut id, ptr::null_mut(), ptr::null_mut(), ptr::null_mut())
        };
        driver.judge("cuStreamGetCaptureInfo", status)?;
        Ok(match capture {
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => None,
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE => Some(id),
            _ => Some(0),
        })
    }

    fn is_capturing(&self, driver: &Entered<'_>) -> Result<bool> {
        const NONE: CUstreamCaptureStatus = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut capture = NONE;
        driver.ensure_alive()?;
        // SAFETY: the stream lives as long as `self`.
        match unsafe { (driver.api.cuStreamIsCapturing)(self.raw(), &mut capture) } {
            // The legacy stream, while a stream that it is ordered with captures.
            Status::STREAM_CAPTURE_IMPLICIT => Ok(true),
            status => driver.judge("cuStreamIsCapturing", status).map(|()| capture != NONE),
        }
    }
}

/// Released streams that safe code can still reach, through a clone of their cudarc handle or a `CudaSlice`
/// that holds one. Those that outlast the device leak.
#[derive(Debug, Default)]
pub(crate) struct Lingering(Mutex<Vec<Stream>>);

impl Lingering {
    pub fn destroy_unused(&self, driver: &Entered<'_>) {
        for stream in lock(&self.0).extract_if(.., |stream| stream.destroy_if_unused(driver) == Ok(true)) {
            drop(ManuallyDrop::into_inner(stream.cudarc));
        }
    }
}

/// Whether a stream is the context's, or that of one of its green contexts. Those share its memory and its events,
/// and a wait for the context covers them.
///
/// # Safety
///
/// The stream is alive, and is not a default stream.
unsafe fn belongs_to(context: &Context, raw: CUstream) -> Result<bool> {
    let (driver, mut owner, mut green) = (context.enter()?, ptr::null_mut(), ptr::null_mut());
    if let Some(ask) = driver.optional.stream_contexts {
        // SAFETY: the caller's promise, and it only writes the two contexts.
        driver.judge("cuStreamGetCtx_v2", unsafe { ask(raw, &mut owner, &mut green) })?;
        if green.is_null() || owner == context.raw() {
            return Ok(owner == context.raw());
        }
    }
    // The device may have been given a green context in the guise of a plain one, which only this version names.
    // SAFETY: the caller's promise, and it only writes the context.
    match unsafe { (driver.api.cuStreamGetCtx)(raw, &mut owner) } {
        Status::NOT_SUPPORTED => Ok(false),
        status => driver.judge("cuStreamGetCtx", status).map(|()| owner == context.raw()),
    }
}

fn is_legacy(raw: CUstream) -> bool {
    raw.is_null() || raw == LEGACY
}

fn foreign_stream() -> BackendError {
    BackendError::Failed { call: "adopting a stream", reason: "it belongs to another CUDA context".into() }
}
