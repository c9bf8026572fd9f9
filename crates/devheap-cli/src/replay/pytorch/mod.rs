//! What makes a snapshot's replay the job on the PyTorch plug-in, and not on a plain heap.
//!
//! The settings of the heap and its streams are the plug-in's own, from [`devheap::internal::pytorch`].

mod backend;
mod graphs;

pub(super) use self::backend::TensorBackend;
pub(super) use self::graphs::Graphs;
