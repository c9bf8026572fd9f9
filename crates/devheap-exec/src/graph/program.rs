//! A graph in the order of dispatch, with each op's stream and storage worked out.

use std::collections::HashMap;
use std::time::Duration;

use devheap_alloc::Stream;
use devheap_plan::offload;

use super::Graph;
use super::in_place::share_in_place;
use super::op::{Outline, Work};
use crate::runtime::{Course, Slot, Streams, guess_duration};
use crate::tensor::Kind;
use crate::{Tensor, TensorId};

/// An op, ready to dispatch. Other tasks are named by their places in the program.
#[derive(Debug)]
pub(super) struct Task {
    /// In the graph.
    pub index: usize,
    pub name: String,
    pub reads: Vec<Slot>,
    pub writes: Vec<Slot>,
    pub shape_only_lens: Vec<u64>,
    /// Its place in [`Program::streams`], unless it runs on the host.
    pub stream: Option<usize>,
    pub is_synchronous: bool,
    pub duration: Duration,
    pub after: Vec<usize>,
    /// The storage whose last use it is.
    pub releases: Vec<Slot>,
    /// The device work to wait for. A task that is not earlier in the program stands for its run in the step before.
    pub waits: Vec<usize>,
    /// The host work to wait for.
    pub joins: Vec<usize>,
    /// Whether any task waits for it.
    pub is_awaited: bool,
}

#[derive(Debug)]
pub(super) struct Program {
    pub tasks: Vec<Task>,
    pub streams: Vec<Stream>,
    /// By slot. A tensor has the slot of its own number, unless it is written in place.
    pub storage: Vec<Tensor>,
    /// By tensor.
    pub slots: Vec<Slot>,
    /// What must have contents when a step starts.
    pub needed: Vec<Slot>,
}

impl Program {
    /// Also returns each task's work.
    pub fn new<'a>(graph: Graph<'a>, order: &[usize], streams: &Streams) -> (Self, Vec<Work<'a>>) {
        let Graph { tensors: mut storage, ops, .. } = graph;
        let mut places = vec![0; order.len()];
        order.iter().enumerate().for_each(|(place, &index)| places[index] = place);
        let mut ops: Vec<_> = ops.into_iter().enumerate().collect();
        ops.sort_by_key(|&(index, _)| places[index]);
        let slots = share_in_place(&mut storage, &ops.iter().map(|it| &it.1.outline).collect::<Vec<_>>());

        let (mut distinct, mut numbers) = (Vec::new(), HashMap::new());
        let tasks = ops.into_iter().map(|(index, op)| {
            let (work, outline) = (op.work, op.outline);
            let stream = choose_stream(&work, &outline, streams).map(|stream| {
                *numbers.entry(stream.id()).or_insert_with(|| {
                    distinct.push(stream.clone());
                    distinct.len() - 1
                })
            });
            let slots_of = |ids: &[TensorId]| ids.iter().map(|id| slots[id.index()]).collect();
            let len = |id: &TensorId| storage[id.index()].len;
            let task = Task {
                index,
                reads: slots_of(&outline.reads),
                writes: slots_of(&outline.writes),
                shape_only_lens: outline.shape_only.iter().map(len).collect(),
                stream,
                is_synchronous: outline.is_synchronous,
                duration: outline
                    .duration
                    .unwrap_or_else(|| guess_duration(outline.reads.iter().chain(&outline.writes).map(len))),
                after: outline.after.iter().map(|other| places[other.0]).collect(),
                name: outline.name,
                releases: Vec::new(),
                waits: Vec::new(),
                joins: Vec::new(),
                is_awaited: false,
            };
            (task, work)
        });
        let (tasks, works) = tasks.unzip();
        let mut program = Self { tasks, streams: distinct, storage, slots, needed: Vec::new() };
        program.find_lifetimes();
        program.find_waits();
        (program, works)
    }

    fn find_lifetimes(&mut self) {
        let mut last_uses = vec![None; self.storage.len()];
        for (place, task) in self.tasks.iter().enumerate() {
            for (at, &slot) in task.reads.iter().chain(&task.writes).enumerate() {
                if last_uses[slot].replace(place).is_none() && at < task.reads.len() {
                    self.needed.push(slot);
                }
            }
        }
        for (slot, last_use) in last_uses.into_iter().enumerate() {
            if let (Some(place), Kind::Input | Kind::Temporary) = (last_use, self.storage[slot].kind) {
                self.tasks[place].releases.push(slot);
            }
        }
    }

    /// The planner sees one stream. What overlaps on others only ends sooner than it expects.
    pub fn course(&self, link_speed: u64) -> Course {
        let tensors = self.storage.iter().map(|tensor| offload::Tensor {
            size: tensor.len,
            kind: match tensor.kind {
                Kind::Persistent => offload::Kind::Persistent,
                Kind::Input => offload::Kind::Input,
                Kind::Temporary | Kind::Output => offload::Kind::Temporary,
            },
            kept_through: self.tasks.len().checked_sub(1).filter(|_| tensor.kind == Kind::Output),
            offload: tensor.offload,
        });
        let on_device =
            |slots: &[Slot]| slots.iter().copied().filter(|&slot| !self.storage[slot].is_on_host).collect();
        let ops = self.tasks.iter().map(|task| offload::Op {
            reads: on_device(&task.reads),
            writes: on_device(&task.writes),
            duration: task.duration,
        });
        Course {
            step: offload::Step { tensors: tensors.collect(), ops: ops.collect() },
            slots: (0..self.storage.len()).collect(),
            names: self.tasks.iter().map(|task| task.name.clone()).collect(),
            link_speeds: [link_speed as f64; 2],
            only_to_offload: false,
        }
    }
}

fn choose_stream<'s>(work: &Work<'_>, outline: &'s Outline, streams: &'s Streams) -> Option<&'s Stream> {
    let communicator = outline.communicator.as_ref().filter(|_| !outline.is_on_default_stream);
    let unnamed = match work {
        Work::Host(_) => return None,
        Work::Upload => &streams.upload,
        Work::Download => &streams.download,
        Work::Device(_) => communicator.map_or(&streams.default, |communicator| communicator.stream()),
    };
    Some(outline.stream.as_ref().unwrap_or(unnamed))
}
