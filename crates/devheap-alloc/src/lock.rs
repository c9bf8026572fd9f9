//! The heap's lock and threads, which `lock_model` replaces in this crate's tests.

pub(crate) use std::thread::{Thread, ThreadId, current as current_thread, park_timeout as park};

pub(crate) use devheap_backend::internal::{Guard, Lock};
