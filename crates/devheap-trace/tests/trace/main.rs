//! The trace format, through the public API.

mod building;
mod refusals;
mod spellings;
