//! The file formats, through the public API.

mod building;
mod formats;
mod graphs;
mod mutations;
mod promises;
mod refusals;
mod rmm_logs;
mod spellings;
mod timelines;
