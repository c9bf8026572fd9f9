//! Offloading for an engine that has a loop and no graph.

mod keys;
mod recorder;
mod registry;
mod script;

use std::collections::hash_map::Entry;

use devheap_alloc::{Heap, Stream};
use smallvec::SmallVec;

use self::keys::{Declared, Keys};
use self::recorder::{Recorder, StepOutcome};
pub use self::registry::SchedulerRegistry;
pub use self::script::Script;
use crate::runtime::{OpInfo, Runtime, StorageId};
use crate::{Activity, ActivityKind, Error, Options, Result, RunningOp, Stats, Tensor, TensorId};

/// Keeps a loop's tensors within a budget, by moving them to the host while they are idle.
///
/// The engine names each tensor by a key, and calls [`before`](Self::before) for each op and
/// [`end_step`](Self::end_step) after the last. The first step fetches and evicts on demand, and is profiled and
/// recorded as the [`Script`]. Later steps follow a plan for that, which hides the copies behind the ops.
///
/// A step may depart from the script in any way, and runs on demand from there. If two steps in a row depart in the
/// same way, they become the new script. Since any step may depart, the scheduler never assumes that data is dead:
/// a tensor that is not persistent lives until it is [released](Self::release) or its step ends.
///
/// It is one of the heap's reclaimers. An allocation that would fail, inside an op too, takes memory from it, and its
/// next plan leaves that much room.
#[derive(Debug)]
pub struct Scheduler {
    runtime: Runtime,
    keys: Keys,
    recorder: Recorder,
    /// Bytes a second, up and down.
    link_speeds: [f64; 2],
    is_in_step: bool,
    /// Whether the script or its tensors have changed since it was planned.
    needs_plan: bool,
    should_profile: bool,
    is_profiling: bool,
    profile: Vec<Activity>,
}

impl Scheduler {
    /// A scheduler with no tensors, which will record its first step.
    pub fn new(heap: &Heap, options: Options) -> Result<Self> {
        Ok(Self {
            runtime: Runtime::new(heap, &options, false)?,
            keys: Keys::default(),
            recorder: Recorder::default(),
            link_speeds: [options.link_speed as f64; 2],
            is_in_step: false,
            needs_plan: false,
            should_profile: true,
            is_profiling: false,
            profile: Vec::new(),
        })
    }

    /// Describes a key's tensor, for this step and later ones. Changing its length or kind discards its contents.
    pub fn declare(&mut self, key: u64, tensor: Tensor) -> Result<()> {
        if tensor.is_on_host {
            return Err(Error::invalid(format!(
                "{} is a host tensor, which only a graph can have",
                tensor.describe(TensorId(key))
            )));
        }
        let store = &mut self.runtime.lock_between_ops().store;
        match self.keys.0.entry(key) {
            Entry::Vacant(entry) => {
                entry.insert(Declared {
                    storage_id: store.add(TensorId(key), tensor.clone()),
                    tensor,
                    is_planned: false,
                });
            }
            Entry::Occupied(entry) => {
                let declared = entry.into_mut();
                self.needs_plan |= declared.is_planned
                    && (declared.tensor.kind, declared.tensor.offload) != (tensor.kind, tensor.offload);
                store.replace(declared.storage_id, tensor.clone());
                declared.tensor = tensor;
            }
        }
        Ok(())
    }

    /// Forgets a key, with its contents. A plan needs the same keys in every step, so [release](Self::release) those
    /// that will be used again.
    pub fn remove(&mut self, key: u64) -> Result<()> {
        let &Declared { storage_id, is_planned, .. } = self.keys.get(key)?;
        self.recorder.note_release(key);
        let mut state = self.runtime.lock_between_ops();
        if is_planned {
            state.drop_plan();
            self.needs_plan = true;
        }
        state.store.remove(storage_id);
        self.keys.0.remove(&key);
        Ok(())
    }

    /// Copies in a tensor's contents.
    pub fn set(&mut self, key: u64, bytes: &[u8]) -> Result<()> {
        self.runtime.set(self.storage_id(key)?, bytes)
    }

    /// As [`Self::set`], with no copy: `fill` writes straight into pinned memory, which holds anything at first.
    pub fn set_with(&mut self, key: u64, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        self.runtime.set_with(self.storage_id(key)?, fill)
    }

    /// Waits for a tensor's contents.
    pub fn get(&mut self, key: u64) -> Result<Vec<u8>> {
        self.runtime.get(self.storage_id(key)?)
    }

    /// Says that a tensor's contents are no longer needed. Its memory is reused behind the ops so far, with no host wait.
    pub fn release(&mut self, key: u64) -> Result<()> {
        let storage_id = self.storage_id(key)?;
        self.runtime.lock_between_ops().store.release(storage_id);
        self.recorder.note_release(key);
        Ok(())
    }

    /// The hook before an op: makes its tensors resident. Dropping the result is the hook after it.
    ///
    /// A tensor that is written keeps the contents that it has, so it may be updated in part. After an error the op
    /// has not begun, and may be tried again.
    pub fn before<'a>(&'a mut self, name: &str, reads: &[u64], writes: &[u64]) -> Result<RunningOp<'a>> {
        let (mut storage_ids, mut lens) = (SmallVec::<[StorageId; 8]>::new(), SmallVec::<[u64; 8]>::new());
        for &key in reads.iter().chain(writes) {
            let declared = self.keys.get(key)?;
            storage_ids.push(declared.storage_id);
            lens.push(declared.tensor.len);
        }
        if !self.is_in_step {
            self.start_step()?;
        }
        let (planned, index) = (self.recorder.match_op(name, reads, writes, &lens), self.recorder.position);
        let (read_ids, write_ids) = storage_ids.split_at(reads.len());
        let info = OpInfo { index, name, reads: read_ids, writes: write_ids };
        let op = self.runtime.begin_op(&self.runtime.streams.default, info, &[], planned)?;
        self.recorder.note_op(planned, name, reads, writes, &lens);
        Ok(op)
    }

    /// Ends the step, and releases all that is not persistent. It blocks only if the step was profiled.
    pub fn end_step(&mut self) -> Result<()> {
        let mut state = self.runtime.lock_between_ops();
        state.store.release_step();
        if !std::mem::take(&mut self.is_in_step) {
            return Ok(());
        }
        state.end_step();
        drop(state);
        let outcome = self.recorder.end_step();
        self.needs_plan |= outcome == StepOutcome::Recorded;
        if std::mem::take(&mut self.is_profiling) {
            self.profile = self.runtime.finish_profile()?;
            if outcome != StepOutcome::Departed {
                self.learn_from_profile();
            }
        } else {
            self.should_profile |= outcome == StepOutcome::Recorded;
        }
        Ok(())
    }

    /// Plans for a step that has not run, so that the very first can follow the plan. Its keys must be declared.
    pub fn set_script(&mut self, mut script: Script) -> Result<()> {
        if self.is_in_step {
            return Err(Error::invalid("a script cannot be set while a step is under way"));
        }
        script.fill_lens(&self.keys)?;
        self.plan(&script)?;
        (self.recorder, self.should_profile) = (Recorder::with(script), false);
        Ok(())
    }

    /// Changes the budget, and plans for it. The scheduler also forgets how much room others have needed.
    pub fn set_budget(&mut self, bytes: u64) -> Result<()> {
        self.runtime.lock_between_ops().set_budget(bytes)
    }

    /// Has the next step timed on the device, and the plan made anew from its ops' durations and its copies' speed.
    /// Where the device cannot time its work, nothing happens.
    pub fn profile_next_step(&mut self) {
        self.should_profile = true;
    }

    /// What the device did in the last step that was profiled.
    pub fn last_profile(&self) -> &[Activity] {
        &self.profile
    }

    /// Whether a step has been recorded, or a script was [set](Self::set_script).
    pub fn has_script(&self) -> bool {
        !self.recorder.script.ops.is_empty()
    }

    /// Forgets every key and the script, and gives all device and pinned memory back to the heap.
    pub fn clear(&mut self) {
        self.runtime.lock().clear();
        (self.keys, self.recorder, self.profile) = Default::default();
        (self.is_in_step, self.needs_plan, self.should_profile, self.is_profiling) =
            (false, false, true, false);
    }

    /// Blocks until all the ops and copies so far have ended.
    pub fn synchronize(&self) -> Result<()> {
        self.runtime.synchronize()
    }

    /// The stream that the ops run on.
    pub fn default_stream(&self) -> &Stream {
        &self.runtime.streams.default
    }

    /// The counters.
    pub fn stats(&self) -> Stats {
        self.runtime.lock().store.stats
    }

    fn storage_id(&self, key: u64) -> Result<StorageId> {
        Ok(self.keys.get(key)?.storage_id)
    }

    fn start_step(&mut self) -> Result<()> {
        // A script that cannot be planned, say because a key of it is gone, leaves the step to run on demand.
        if self.needs_plan && self.plan(&self.recorder.script.clone()).is_err() {
            self.runtime.lock().drop_plan();
            self.needs_plan = false;
        }
        self.runtime.start_step(!self.recorder.is_erratic)?;
        if std::mem::take(&mut self.should_profile) {
            self.is_profiling =
                self.runtime.synchronize().and_then(|()| self.runtime.start_profile()).is_ok();
        }
        self.is_in_step = true;
        Ok(())
    }

    fn plan(&mut self, script: &Script) -> Result<()> {
        let plan_input = script.plan_input(&self.keys, self.link_speeds)?;
        self.runtime.lock_between_ops().set_plan_input(plan_input)?;
        self.keys.0.values_mut().for_each(|declared| declared.is_planned = false);
        for key in script.ops.iter().flat_map(|op| op.reads.iter().chain(&op.writes)) {
            self.keys.0.entry(*key).and_modify(|declared| declared.is_planned = true);
        }
        self.needs_plan = false;
        Ok(())
    }

    fn learn_from_profile(&mut self) {
        self.recorder.script.take_durations(&self.profile);
        let directions: [fn(ActivityKind) -> bool; 2] = [
            |kind| matches!(kind, ActivityKind::Upload(_)),
            |kind| matches!(kind, ActivityKind::Download(_)),
        ];
        for (speed, is_copy) in self.link_speeds.iter_mut().zip(directions) {
            let copies = self.profile.iter().filter(|activity| is_copy(activity.kind));
            let (bytes, seconds) = copies.fold((0.0, 0.0), |(bytes, seconds), copy| {
                (bytes + copy.bytes as f64, seconds + copy.end.saturating_sub(copy.start).as_secs_f64())
            });
            if bytes > 0.0 && seconds > 0.0 {
                *speed = bytes / seconds;
            }
        }
        self.needs_plan = true;
    }
}
