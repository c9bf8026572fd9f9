//! The heap's locks and threads. This crate's own tests replace them with shuttle's, in `model`.

#[cfg(test)]
mod model;
#[cfg(all(feature = "hold-times", not(test)))]
mod timed;

#[cfg(not(test))]
pub(crate) use std::{
    sync::RwLock,
    thread::{Thread, ThreadId, current as current_thread, park_timeout as park},
};

#[cfg(not(test))]
pub(crate) use devheap_backend::internal::{Guard, Lock};
#[cfg(test)]
pub(crate) use model::{Guard, Lock, RwLock, Thread, ThreadId, current_thread, park};
#[cfg(all(feature = "hold-times", not(test)))]
pub use timed::take_longest_hold;
#[cfg(all(feature = "hold-times", not(test)))]
pub(crate) use timed::{Guard as StateGuard, Lock as StateLock};
#[cfg(any(not(feature = "hold-times"), test))]
pub(crate) use {Guard as StateGuard, Lock as StateLock};
