use std::sync::Arc;

/// Names a tensor of a [`Graph`](crate::Graph) or a [`Scheduler`](crate::Scheduler).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TensorId(pub(crate) u64);

impl TensorId {
    /// Its key. A graph gives its tensors keys that count from 0.
    pub fn key(self) -> u64 {
        self.0
    }

    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Persistent,
    Input,
    Temporary,
    Output,
}

/// Describes some bytes that ops use, and how long they live.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tensor {
    pub(crate) len: u64,
    pub(crate) kind: Kind,
    pub(crate) name: Option<Arc<str>>,
    pub(crate) offload: bool,
    pub(crate) is_on_host: bool,
}

impl Tensor {
    fn new(kind: Kind, len: u64) -> Self {
        Self { len, kind, name: None, offload: false, is_on_host: false }
    }

    /// Lives across steps, as weights and an optimiser's state do. It is set from the host, or written by an op.
    pub fn persistent(len: u64) -> Self {
        Self::new(Kind::Persistent, len)
    }

    /// Is set from the host for each step.
    pub fn input(len: u64) -> Self {
        Self::new(Kind::Input, len)
    }

    /// Is written by an op, and lives within its step.
    pub fn temporary(len: u64) -> Self {
        Self::new(Kind::Temporary, len)
    }

    /// Is written by an op, and lives to the end of its step, for the host to get: after
    /// [`Executor::run`](crate::Executor::run), or before [`Scheduler::end_step`](crate::Scheduler::end_step).
    pub fn output(len: u64) -> Self {
        Self::new(Kind::Output, len)
    }

    /// What errors call it.
    pub fn name(self, name: impl Into<Arc<str>>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Has a plan move it to the host whenever it is idle, even with memory to spare. The plan may move others too.
    pub fn offload(self, offload: bool) -> Self {
        Self { offload, ..self }
    }

    /// Keeps it in pinned host memory, for a graph's host ops and copies.
    pub fn on_host(self) -> Self {
        Self { is_on_host: true, ..self }
    }

    pub(crate) fn describe(&self, id: TensorId) -> String {
        match &self.name {
            Some(name) => format!("tensor {} ({name:?})", id.0),
            None => format!("tensor {}", id.0),
        }
    }
}
