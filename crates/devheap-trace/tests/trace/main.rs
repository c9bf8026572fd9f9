//! The file formats, through the public API.

mod buffer_lists;
mod building;
mod cut_recordings;
mod formats;
mod graphs;
mod mutations;
mod promises;
mod refusals;
mod rmm_logs;
mod snapshots;
mod snapshots_writer;
mod spellings;
mod timelines;
