//! How a check ends.

use std::fmt::{Debug, Display};

use crate::BackendError;

/// How a check ended that found no fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The backend kept the promise.
    Passed,
    /// The promise cannot be tried on this device, for the reason given.
    Skipped(&'static str),
}

/// The fault that a check found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The backend broke a promise. The text says what was seen.
    #[error("{0}")]
    Broken(String),
    /// A valid call failed.
    #[error("`{call}` returned an error: {error}")]
    Call {
        /// The method of the trait.
        call: &'static str,
        /// What it returned.
        error: BackendError,
    },
    /// A call panicked, and what the check held has leaked.
    #[error("the backend panicked")]
    Panicked,
}

/// Why a check ends early.
pub(super) enum Stop {
    Skip(&'static str),
    Fail(Failure),
}

pub(super) type Verdict<T = ()> = Result<T, Stop>;

impl Stop {
    pub fn broken(what: impl Display) -> Self {
        Self::Fail(Failure::Broken(what.to_string()))
    }

    /// Blames the named method for an error.
    pub fn call(call: &'static str) -> impl Fn(BackendError) -> Self {
        move |error| Self::Fail(Failure::Call { call, error })
    }
}

pub(super) fn ensure(holds: bool, otherwise: impl Display) -> Verdict {
    if holds { Ok(()) } else { Err(Stop::broken(otherwise)) }
}

pub(super) fn ensure_eq<T: PartialEq + Debug>(found: T, expected: T, what: &str) -> Verdict {
    ensure(found == expected, format_args!("{what}: found {found:?}, expected {expected:?}"))
}

pub(super) fn ensure_bytes(found: &[u8], expected: &[u8], what: impl Display) -> Verdict {
    if found == expected {
        return Ok(());
    }
    let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
    let (len, found, expected) = (expected.len(), found[at], expected[at]);
    Err(Stop::broken(format_args!("{what}: byte {at} of {len} is {found:#04x}, expected {expected:#04x}")))
}

/// Checks that no two `(start, size)` extents share a byte.
pub(super) fn ensure_disjoint(extents: impl IntoIterator<Item = (u64, u64)>, what: &str) -> Verdict {
    let mut extents: Vec<_> = extents.into_iter().collect();
    extents.sort_unstable();
    extents.windows(2).try_for_each(|pair| {
        ensure(pair[1].0 - pair[0].0 >= pair[0].1, format_args!("{what} overlap: (start, size) is {pair:x?}"))
    })
}
