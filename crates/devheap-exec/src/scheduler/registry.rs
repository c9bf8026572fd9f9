use std::collections::HashMap;
use std::collections::hash_map::Entry;

use devheap_alloc::Heap;

use crate::{Options, Result, Scheduler};

/// One [`Scheduler`] for each graph id, all on one heap and so under its one budget.
#[derive(Debug)]
pub struct SchedulerRegistry {
    heap: Heap,
    options: Options,
    by_graph: HashMap<u64, Scheduler>,
}

impl SchedulerRegistry {
    /// None so far. Each will start with these options.
    pub fn new(heap: &Heap, options: Options) -> Self {
        Self { heap: heap.clone(), options, by_graph: HashMap::new() }
    }

    /// A graph's scheduler, which is created on first use.
    pub fn scheduler(&mut self, graph: u64) -> Result<&mut Scheduler> {
        Ok(match self.by_graph.entry(graph) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Scheduler::new(&self.heap, self.options.clone())?),
        })
    }

    /// A graph's scheduler, if it has one.
    pub fn find_scheduler(&mut self, graph: u64) -> Option<&mut Scheduler> {
        self.by_graph.get_mut(&graph)
    }

    /// Takes a graph's scheduler out. Dropping it gives all its memory back.
    pub fn remove(&mut self, graph: u64) -> Option<Scheduler> {
        self.by_graph.remove(&graph)
    }
}
