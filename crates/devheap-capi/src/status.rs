//! What a call returns. The numbers never change.

/// DEVHEAP_OK, or one of the DEVHEAP_ERROR_ constants.
pub type Status = i32;

/// The call succeeded.
pub const DEVHEAP_OK: Status = 0;
/// The request does not fit. devheap_last_out_of_memory() says where the memory is.
pub const DEVHEAP_ERROR_OUT_OF_MEMORY: Status = 1;
/// The call makes no sense, and changed nothing.
pub const DEVHEAP_ERROR_INVALID_ARGUMENT: Status = 2;
/// The address is of no live block of this heap: it is null, foreign or already freed.
pub const DEVHEAP_ERROR_UNKNOWN_BLOCK: Status = 3;
/// The object cannot be destroyed yet, and stays as it was.
pub const DEVHEAP_ERROR_IN_USE: Status = 4;
/// The device, or this version of the library, cannot do that.
pub const DEVHEAP_ERROR_UNSUPPORTED: Status = 5;
/// There is no such driver or device.
pub const DEVHEAP_ERROR_UNAVAILABLE: Status = 6;
/// One call to the driver failed.
pub const DEVHEAP_ERROR_DRIVER: Status = 7;
/// The device is unusable for good: it is lost, its driver has shut down, or this is a forked child.
pub const DEVHEAP_ERROR_DEVICE_LOST: Status = 8;
/// A file cannot be written.
pub const DEVHEAP_ERROR_FILE: Status = 9;
/// A bug in devheap.
pub const DEVHEAP_ERROR_INTERNAL: Status = 10;
