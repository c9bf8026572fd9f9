//! The simulator through its public API.

// The simulator checks the rules of the `unsafe` calls, and many of these tests break one on purpose.
#![allow(clippy::undocumented_unsafe_blocks)]

mod captures;
mod claims;
mod conformance;
mod contents;
mod costs;
mod faults;
mod growth;
mod hazards;
mod misuse;
mod rig;
mod shadow;
mod sharing;
mod timed;
mod timing;
