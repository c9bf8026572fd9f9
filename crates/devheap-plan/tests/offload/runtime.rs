//! Runs a plan byte by byte, with no code from the planner, and panics at the first broken rule.

use std::collections::BTreeSet;
use std::ops::Range;

use devheap_plan::offload::{Action, Kind, Limits, Op, Placement, Plan, Step};

/// What a steady step did.
#[derive(Debug, Default)]
pub struct Outcome {
    pub uploads: Vec<usize>,
    pub downloads: Vec<usize>,
    pub seconds: f64,
}

/// Runs five steps from a cold start.
pub fn run(step: &Step, limits: &Limits, plan: &Plan) -> Outcome {
    let mut runtime = Runtime {
        step,
        limits,
        tensors: (0..step.tensors.len()).map(|tensor| State::new(step, tensor)).collect(),
        busy_until: vec![0.0; plan.height as usize],
        streams: [0.0; 3],
        height: 0,
        next_op: 0,
        is_cold: true,
        outcome: Outcome::default(),
    };
    assert!(plan.start.is_sorted_by_key(|placement| runtime.tensors[placement.tensor].uses[0]));
    assert_eq!(plan.actions.last(), Some(&Action::Run(step.ops.len() - 1)));
    for &placement in &plan.start {
        runtime.place(placement);
        runtime.upload(placement.tensor);
    }
    let ends = [(); 5].map(|()| runtime.step(plan));
    assert_eq!(runtime.height, plan.height);
    Outcome { seconds: (ends[4] - ends[2]) / 2.0, ..runtime.outcome }
}

fn operands(op: &Op) -> BTreeSet<usize> {
    op.reads.iter().chain(&op.writes).copied().collect()
}

#[derive(Default)]
struct State {
    uses: Vec<usize>,
    /// The last op of its life.
    end: usize,
    bytes: Option<Range<usize>>,
    /// Where its current contents are.
    on_host: bool,
    on_device: bool,
    /// Whether an op has run without it since its last use.
    was_away: bool,
    uploaded: f64,
    downloaded: f64,
}

impl State {
    fn new(step: &Step, tensor: usize) -> Self {
        let uses: Vec<_> =
            (0..step.ops.len()).filter(|&op| operands(&step.ops[op]).contains(&tensor)).collect();
        let (end, on_host) = match step.tensors[tensor].kind {
            Kind::Persistent => (usize::MAX, true),
            _ => (uses.last().copied().max(step.tensors[tensor].kept_through).unwrap_or(0), false),
        };
        Self { uses, end, on_host, was_away: true, ..Self::default() }
    }
}

struct Runtime<'a> {
    step: &'a Step,
    limits: &'a Limits,
    tensors: Vec<State>,
    busy_until: Vec<f64>,
    /// When compute, uploads and downloads fall idle.
    streams: [f64; 3],
    height: u64,
    next_op: usize,
    is_cold: bool,
    outcome: Outcome,
}

impl Runtime<'_> {
    /// Returns when the step's last op ends.
    fn step(&mut self, plan: &Plan) -> f64 {
        (self.next_op, self.outcome) = (0, Outcome::default());
        for (state, tensor) in self.tensors.iter_mut().zip(&self.step.tensors) {
            state.on_host |= tensor.kind == Kind::Input;
        }
        for &action in &plan.actions {
            match action {
                Action::Place(placement) => self.place(placement),
                Action::Upload(tensor) => self.upload(tensor),
                Action::Download(tensor) => self.download(tensor),
                Action::Evict(tensor) => self.evict(tensor),
                Action::Run(op) => self.run(op),
            }
        }
        let mut resident = BTreeSet::new();
        for (tensor, state) in self.tensors.iter_mut().enumerate() {
            if self.step.tensors[tensor].kind != Kind::Persistent {
                *state = State::new(self.step, tensor);
            }
            resident.extend(state.bytes.as_ref().map(|bytes| (tensor, bytes.start as u64)));
        }
        assert_eq!(resident, plan.start.iter().map(|it| (it.tensor, it.offset)).collect());
        self.is_cold = false;
        self.streams[0]
    }

    fn place(&mut self, Placement { tensor, offset }: Placement) {
        let &Limits { budget, alignment, max_range, .. } = self.limits;
        let end = offset + self.step.tensors[tensor].size.next_multiple_of(alignment);
        assert!(offset % alignment == 0 && end <= budget, "{tensor} is at {offset}");
        assert!(if end == offset { offset == 0 } else { offset / max_range == (end - 1) / max_range });
        assert!(!self.tensors[tensor].uses.is_empty(), "{tensor} is unused");
        let bytes = offset as usize..end as usize;
        for other in self.tensors.iter().filter_map(|state| state.bytes.as_ref()) {
            assert!(other.start.max(bytes.start) >= other.end.min(bytes.end), "{tensor} overlaps {other:?}");
        }
        assert_eq!(self.tensors[tensor].bytes.replace(bytes), None, "{tensor} is placed twice");
        self.height = self.height.max(end);
    }

    fn upload(&mut self, tensor: usize) {
        let state = &self.tensors[tensor];
        assert!(state.on_host && !state.on_device, "{tensor} is uploaded stale or twice");
        let after = state.downloaded.max(self.free_at(tensor));
        let seconds = self.step.tensors[tensor].size as f64 / self.limits.upload_bytes_per_second;
        self.tensors[tensor].uploaded = self.queue(1, after, seconds, [tensor]);
        self.tensors[tensor].on_device = true;
        self.outcome.uploads.push(tensor);
    }

    fn download(&mut self, tensor: usize) {
        assert!(self.tensors[tensor].on_device, "{tensor} has nothing to download");
        if self.tensors[tensor].on_host {
            return assert!(self.is_cold, "{tensor} is copied out twice");
        }
        let seconds = self.step.tensors[tensor].size as f64 / self.limits.download_bytes_per_second;
        self.tensors[tensor].downloaded = self.queue(2, 0.0, seconds, [tensor]);
        self.tensors[tensor].on_host = true;
        self.outcome.downloads.push(tensor);
    }

    fn evict(&mut self, tensor: usize) {
        let state = &mut self.tensors[tensor];
        assert!(state.bytes.take().is_some(), "{tensor} is evicted twice");
        assert!(state.on_host || state.end < self.next_op, "{tensor} is lost");
        state.on_device = false;
    }

    fn run(&mut self, index: usize) {
        assert_eq!(index, self.next_op);
        let (op, ops) = (&self.step.ops[index], self.step.ops.len());
        let (used, mut after) = (operands(op), 0f64);
        for &tensor in &used {
            let (described, state) = (self.step.tensors[tensor], &self.tensors[tensor]);
            let is_born = described.kind == Kind::Temporary && state.uses[0] == index;
            assert!(state.on_device || is_born, "op {index} lacks {tensor}");
            let was_idle = !state.uses.contains(&((index + ops - 1) % ops));
            assert!(state.was_away || !was_idle || !described.offload, "{tensor} ignores its mark");
            after = after.max(if is_born { self.free_at(tensor) } else { state.uploaded });
            let state = &mut self.tensors[tensor];
            if is_born || op.writes.contains(&tensor) {
                after = after.max(state.downloaded);
                (state.on_device, state.on_host) = (true, false);
            }
            state.was_away = false;
        }
        for (tensor, state) in self.tensors.iter_mut().enumerate() {
            assert!(state.bytes.is_none() || index <= state.end, "{tensor} is dead but placed");
            state.was_away |= state.bytes.is_none() || (self.is_cold && state.uses[0] > index);
        }
        self.queue(0, after, op.duration.as_secs_f64(), used);
        self.next_op += 1;
    }

    fn bytes(&self, tensor: usize) -> Range<usize> {
        self.tensors[tensor].bytes.clone().unwrap_or_else(|| panic!("{tensor} is not placed"))
    }

    fn free_at(&self, tensor: usize) -> f64 {
        self.busy_until[self.bytes(tensor)].iter().copied().fold(0.0, f64::max)
    }

    fn queue(
        &mut self,
        stream: usize,
        after: f64,
        seconds: f64,
        tensors: impl IntoIterator<Item = usize>,
    ) -> f64 {
        let stream = if self.limits.copies_overlap { stream } else { 0 };
        let end = after.max(self.streams[0]).max(self.streams[stream]) + seconds;
        for tensor in tensors {
            let bytes = self.bytes(tensor);
            self.busy_until[bytes].iter_mut().for_each(|until| *until = until.max(end));
        }
        self.streams[stream] = end;
        end
    }
}
