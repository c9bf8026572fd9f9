//! How many bytes are resident at each op.

use std::ops::Range;

/// A segment tree over the ops.
pub(super) struct Load {
    /// Bytes that are resident during all of a node's ops, and counted at no node above.
    own: Vec<u64>,
    /// A node's own bytes plus the higher peak of its children.
    peak: Vec<u64>,
}

impl Load {
    pub fn new(ops: usize) -> Self {
        let nodes = vec![0; 2 * ops.next_power_of_two()];
        Self { own: nodes.clone(), peak: nodes }
    }

    pub fn add(&mut self, ops: Range<usize>, bytes: u64) {
        self.add_below(1, 0..self.own.len() / 2, &ops, bytes);
    }

    pub fn peak(&self, ops: Range<usize>) -> u64 {
        self.peak_below(1, 0..self.own.len() / 2, &ops)
    }

    fn add_below(&mut self, node: usize, span: Range<usize>, ops: &Range<usize>, bytes: u64) {
        if ops.start <= span.start && span.end <= ops.end {
            self.own[node] += bytes;
            self.peak[node] += bytes;
        } else if ops.start < span.end && span.start < ops.end {
            let middle = span.start.midpoint(span.end);
            self.add_below(2 * node, span.start..middle, ops, bytes);
            self.add_below(2 * node + 1, middle..span.end, ops, bytes);
            self.peak[node] = self.own[node] + self.peak[2 * node].max(self.peak[2 * node + 1]);
        }
    }

    fn peak_below(&self, node: usize, span: Range<usize>, ops: &Range<usize>) -> u64 {
        if ops.start <= span.start && span.end <= ops.end {
            self.peak[node]
        } else if ops.start < span.end && span.start < ops.end {
            let middle = span.start.midpoint(span.end);
            let left = self.peak_below(2 * node, span.start..middle, ops);
            self.own[node] + left.max(self.peak_below(2 * node + 1, middle..span.end, ops))
        } else {
            0
        }
    }
}
