/// Finds the conflicts in a sequence of ops: a read after a write, and a write after a read or a write.
pub(super) struct Hazards(Vec<History>);

#[derive(Clone, Default)]
struct History {
    last_write: Option<usize>,
    reads_since: Vec<usize>,
}

impl Hazards {
    pub fn new(tensors: usize) -> Self {
        Self(vec![History::default(); tensors])
    }

    /// Adds the next op, and returns the earlier ops that it must follow. Its other conflicts are ordered
    /// transitively through these.
    pub fn next(
        &mut self,
        op: usize,
        reads: impl Iterator<Item = usize>,
        writes: impl Iterator<Item = usize>,
    ) -> Vec<usize> {
        let mut earlier = Vec::new();
        for read in reads {
            earlier.extend(self.0[read].last_write);
            self.0[read].reads_since.push(op);
        }
        for write in writes {
            earlier.extend(self.0[write].last_write.replace(op));
            earlier.append(&mut self.0[write].reads_since);
        }
        earlier.retain(|&other| other != op);
        earlier
    }

    pub fn forget(&mut self, tensor: usize) {
        self.0[tensor] = History::default();
    }
}
