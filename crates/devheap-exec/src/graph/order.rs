//! The order of dispatch.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Graph;
use super::hazards::Hazards;
use crate::{Error, Result, TensorId};

impl Graph<'_> {
    /// The ops' indices, each after all that it depends on.
    pub(super) fn dispatch_order(&self) -> Result<Vec<usize>> {
        let earlier = self.dependencies();
        let mut later = vec![Vec::new(); earlier.len()];
        for (op, earlier) in earlier.iter().enumerate() {
            earlier.iter().for_each(|&other| later[other].push(op));
        }
        let mut blockers: Vec<_> = earlier.iter().map(Vec::len).collect();
        let sort_key = |op: usize| (self.ops[op].spec.priority, Reverse(op));
        let mut ready: BinaryHeap<_> =
            (0..earlier.len()).filter(|&op| blockers[op] == 0).map(sort_key).collect();
        let mut order = Vec::with_capacity(earlier.len());
        while let Some((_, Reverse(op))) = ready.pop() {
            order.push(op);
            for &next in &later[op] {
                blockers[next] -= 1;
                ready.extend((blockers[next] == 0).then(|| sort_key(next)));
            }
        }
        match blockers.iter().position(|&count| count > 0) {
            None => Ok(order),
            Some(stuck) => Err(self.cycle_behind(stuck, &earlier, &blockers)),
        }
    }

    fn dependencies(&self) -> Vec<Vec<usize>> {
        let (mut hazards, mut last_collective) = (Hazards::new(self.tensors.len()), None);
        let specs = self.ops.iter().map(|op| &op.spec).enumerate();
        let dependencies = specs.map(|(op, spec)| {
            let [reads, writes] =
                [&spec.reads, &spec.writes].map(|ids| ids.iter().copied().map(TensorId::index));
            let mut earlier = hazards.next(op, reads, writes);
            earlier.extend(spec.after.iter().map(|other| other.0));
            if spec.communicator.is_some() {
                earlier.extend(last_collective.replace(op));
            }
            earlier
        });
        dependencies.collect()
    }

    /// Every blocked op has a blocked one before it, so going back from one ends in a cycle.
    fn cycle_behind(&self, mut op: usize, earlier: &[Vec<usize>], blockers: &[usize]) -> Error {
        let (mut path, mut positions) = (Vec::new(), vec![None; earlier.len()]);
        loop {
            if let Some(start) = positions[op].replace(path.len()) {
                let names = path[start..].iter().rev().map(|&op: &usize| self.ops[op].spec.name.clone());
                return Error::Cycle { ops: names.collect() };
            }
            path.push(op);
            op = earlier[op].iter().copied().find(|&other| blockers[other] > 0).unwrap_or(op);
        }
    }
}
