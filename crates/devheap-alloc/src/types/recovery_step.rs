use std::fmt;

/// One thing that the heap tries when it has no hole for a request, cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum RecoveryStep {
    /// Take memory whose work has completed, or is already ordered before the stream's.
    TakeCompleted,
    /// Take more memory from the driver.
    Grow,
    /// Take another stream's memory behind a wait on the device.
    WaitOnDevice,
    /// Move idle pages to where they are needed, or release idle segments.
    MoveIdle,
    /// Block until pending work ends.
    WaitOnHost,
    /// Ask the registered reclaimers to free memory.
    Reclaim,
    /// Block until another thread frees memory.
    WaitForFree,
}

impl RecoveryStep {
    pub(crate) const COUNT: usize = Self::WaitForFree as usize + 1;

    pub(crate) const ALL: [Self; Self::COUNT] = [
        Self::TakeCompleted,
        Self::Grow,
        Self::WaitOnDevice,
        Self::MoveIdle,
        Self::WaitOnHost,
        Self::Reclaim,
        Self::WaitForFree,
    ];
}

impl fmt::Display for RecoveryStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TakeCompleted => "taking completed memory",
            Self::Grow => "growing",
            Self::WaitOnDevice => "waiting on the device",
            Self::MoveIdle => "moving idle memory",
            Self::WaitOnHost => "waiting for pending work",
            Self::Reclaim => "asking the reclaimers",
            Self::WaitForFree => "waiting for a free",
        })
    }
}
