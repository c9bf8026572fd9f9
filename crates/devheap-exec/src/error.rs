/// The result of a call to an executor or a scheduler.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error of the caller's own.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed. The executor or scheduler still works afterwards, and has lost no persistent data.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The heap or its device failed, or the device or the host ran out of memory.
    #[error(transparent)]
    Heap(#[from] devheap_alloc::Error),
    /// An op's tensors do not fit the budget together.
    #[error(
        "the op {op:?} needs {needed} bytes at once, so that is the smallest budget; this one is {budget}"
    )]
    #[non_exhaustive]
    BudgetTooSmall {
        /// The op's name. Where the whole step is known, it is the op that needs the most.
        op: String,
        /// The bytes of its tensors, with their padding.
        needed: u64,
        /// The budget, or the heap's if that is less.
        budget: u64,
    },
    /// An op's tensors cannot be laid out in the ranges that the device can supply.
    #[error("the op {op:?} uses {tensor}, which does not fit in the device's ranges of {largest} bytes")]
    #[non_exhaustive]
    TooLarge {
        /// The op's name.
        op: String,
        /// The tensor that found no room.
        tensor: String,
        /// The size of the largest range.
        largest: u64,
    },
    /// An instruction failed. The source is its closure's error, or the [heap's](devheap_alloc::Error).
    #[error("the op {name:?} failed: {source}")]
    #[non_exhaustive]
    Op {
        /// The op's name.
        name: String,
        /// What went wrong.
        source: BoxError,
    },
    /// An instruction's closure panicked.
    #[error("the op {name:?} panicked: {message}")]
    #[non_exhaustive]
    Panicked {
        /// The op's name.
        name: String,
        /// What it said.
        message: String,
    },
    /// Instructions depend on each other. Each of those named comes before the next, and the last before the first.
    #[error("these ops depend on each other in a cycle: {0:?}")]
    Cycle(Vec<String>),
    /// An instruction reads a tensor that no earlier one writes, and that does not come from the host.
    #[error("the op {op:?} reads {tensor}, which nothing has written")]
    #[non_exhaustive]
    NeverWritten {
        /// The op's name.
        op: String,
        /// The tensor.
        tensor: String,
    },
    /// A tensor is needed, but was neither set nor written, or its life has ended.
    #[error("{0} has no contents: it was not set or written, or its life has ended")]
    NoContents(String),
    /// A call or a description makes no sense.
    #[error("{0}")]
    Invalid(String),
}

impl From<devheap_alloc::TransferError> for Error {
    fn from(failed: devheap_alloc::TransferError) -> Self {
        Self::Heap(failed.error)
    }
}
