//! The one rule for trying a driver call again.

use crate::{BackendError, Result};

/// Makes a call, and makes it once more if it failed in a way that changed nothing and may pass.
///
/// This is for a call whose failure nobody can be told of, or would cost more than the call: one that gives something
/// back, undoes half a change, or proves that work has ended. Any other failure goes to the caller.
pub fn retry_once<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    match call() {
        Err(BackendError::Failed { .. } | BackendError::OutOfMemory) => call(),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The outcome and the number of calls, if the first `failures` of them fail.
    fn after(failures: u32, error: &BackendError) -> (Result<()>, u32) {
        let mut calls = 0;
        let outcome = retry_once(|| {
            calls += 1;
            if calls <= failures { Err(error.clone()) } else { Ok(()) }
        });
        (outcome, calls)
    }

    #[test]
    fn a_failure_that_may_pass_gets_one_more_try() {
        for error in [BackendError::OutOfMemory, BackendError::Failed { call: "wait", reason: "busy".into() }]
        {
            assert_eq!(after(0, &error), (Ok(()), 1));
            assert_eq!(after(1, &error), (Ok(()), 2));
            assert_eq!(after(2, &error), (Err(error), 2));
        }
    }

    #[test]
    fn a_failure_that_cannot_pass_gets_none() {
        use BackendError::{Forked, Lost, ShutDown, Unavailable, Unsupported};
        for error in
            [Lost("a reset".into()), ShutDown, Forked, Unsupported("maps"), Unavailable("gone".into())]
        {
            assert_eq!(after(1, &error), (Err(error), 1));
        }
    }
}
