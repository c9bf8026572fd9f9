//! Uses of a job's views on a stream that is not the job's.
//!
//! The heap orders and protects only work on the job's stream. So the host waits for that stream before such a use,
//! and for the use before the job ends. If a wait fails, the error is stored in cudarc's context, and cudarc's next
//! call reports it.

use std::fmt::{self, Write};

use super::cudarc::driver::{CudaStream, DriverError, LaunchArgs, SyncOnDrop};

/// Guards a use on `used`, which cudarc queues before it drops the result.
pub(super) fn protect<'a>(job: &CudaStream, used: &'a CudaStream) -> SyncOnDrop<'a> {
    if job == used {
        return SyncOnDrop::Sync(None);
    }
    warn();
    let ordered = wait_with_retry(|| job.synchronize());
    // cudarc has bound this context for the call that follows.
    used.context().record_err(used.context().bind_to_thread().and(ordered));
    SyncOnDrop::sync_stream(used)
}

pub(super) fn before_launch(job: &CudaStream) {
    warn();
    job.context().record_err(job.synchronize());
}

/// The launch's stream may be gone by now, so this waits for all of them.
pub(super) fn after_launch(job: &CudaStream) {
    job.context().record_err(wait_with_retry(|| job.context().synchronize()));
}

/// Waits again if the first wait fails. When cudarc has a stored error from an earlier call, it returns that
/// without waiting. The error is logged, because storing it again would cancel the next wait too.
fn wait_with_retry(wait: impl Fn() -> Result<(), DriverError>) -> Result<(), DriverError> {
    wait().or_else(|error| {
        log::error!("CUDA reported {error:?} before a wait for a job's buffer, which is tried again");
        wait()
    })
}

fn warn() {
    log::warn!("a job's buffer is used on another stream than the job's, which makes the host wait for both");
}

/// Whether the launch is known to be on this stream.
///
/// cudarc shows a launch's stream only at the start of its `Debug` output. If that ever changes, the answer is
/// "not known", which is slow and safe.
pub(super) fn launches_on(launch: &LaunchArgs<'_>, stream: &CudaStream) -> bool {
    let mut start = [0; 96];
    let mut text = Truncated(&mut start[..]);
    // It stops with an error once the buffer is full.
    let _ = write!(text, "{launch:?}");
    let handle = (start.strip_prefix(b"LaunchArgs { stream: CudaStream { cu_stream: 0x"))
        .and_then(|rest| rest.split(|&byte| byte == b',').next())
        .and_then(|digits| usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok());
    handle == Some(stream.cu_stream().addr())
}

struct Truncated<'a>(&'a mut [u8]);

impl Write for Truncated<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        std::io::Write::write_all(&mut self.0, text.as_bytes()).map_err(|_| fmt::Error)
    }
}
