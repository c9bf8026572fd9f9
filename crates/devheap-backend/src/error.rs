/// The result of a driver call.
pub type Result<T, E = BackendError> = std::result::Result<T, E>;

/// Why a driver call failed. The variants are the cases that the heap treats differently.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BackendError {
    /// The driver has no memory or addresses left. The call may succeed once some are released.
    #[error("the driver is out of memory")]
    OutOfMemory,
    /// The device is unusable for good. Nothing is retried.
    #[error("the device is lost: {0}")]
    Lost(String),
    /// The process is exiting and the driver is gone. What is still held leaks.
    #[error("the driver has shut down")]
    ShutDown,
    /// This process is a fork of the one that opened the device. What it inherited leaks.
    #[error("the device cannot be used after a fork: start child processes by spawning them instead")]
    Forked,
    /// The device cannot do what is named.
    #[error("the device does not support {0}")]
    Unsupported(&'static str),
    /// There is no such driver or device. The text says what was tried.
    #[error("{0}")]
    Unavailable(String),
    /// This one call failed and changed nothing.
    #[error("{call} failed: {reason}")]
    Failed {
        /// The driver's function.
        call: &'static str,
        /// The driver's code and what it means.
        reason: String,
    },
}

impl BackendError {
    /// Whether every later call will fail too.
    pub fn is_fatal(&self) -> bool {
        matches!(self, Self::Lost(_) | Self::ShutDown | Self::Forked)
    }
}
