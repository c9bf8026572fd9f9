//! The file formats, through the public API.

mod building;
mod graphs;
mod refusals;
mod spellings;
