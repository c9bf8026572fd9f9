//! Compares each step with the script, and decides when a step replaces the script.

use super::Script;
use super::script::ScriptOp;

#[derive(Debug, Default)]
pub(super) struct Recorder {
    /// Empty until a step has been recorded.
    pub script: Script,
    /// How many ops this step has had.
    pub position: usize,
    /// This step so far, once it has departed from the script.
    departed: Option<Script>,
    /// The step before, if it departed.
    last_departed: Option<Script>,
    /// Whether the last two steps both departed, in different ways. Activating a plan moves all resident data to
    /// the host and back, so it is put off until the steps repeat again.
    pub is_erratic: bool,
}

/// How a step compares with those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StepOutcome {
    Followed,
    Departed,
    /// It was the first, or departed just as the one before did. It is the script now.
    Recorded,
}

impl Recorder {
    pub fn with(script: Script) -> Self {
        Self { script, ..Self::default() }
    }

    /// The op's position in the script, or `None` if the op or an earlier one in this step does not match it.
    pub fn match_op(&self, name: &str, reads: &[u64], writes: &[u64], lens: &[u64]) -> Option<usize> {
        let op = self.script.ops.get(self.position).filter(|_| self.departed.is_none())?;
        op.matches(name, reads, writes, lens).then_some(self.position)
    }

    /// Notes an op that has begun. `matched` is what [`Self::match_op`] returned for it.
    pub fn note_op(
        &mut self,
        matched: Option<usize>,
        name: &str,
        reads: &[u64],
        writes: &[u64],
        lens: &[u64],
    ) {
        if matched.is_none() {
            self.depart().ops.push(ScriptOp::new(name, reads, writes, lens));
        }
        self.position += 1;
    }

    pub fn note_release(&mut self, key: u64) {
        self.departed.iter_mut().for_each(|departed| _ = departed.release(key));
    }

    pub fn end_step(&mut self) -> StepOutcome {
        if self.position < self.script.ops.len() {
            self.depart();
        }
        self.position = 0;
        let (step, before) = (self.departed.take(), self.last_departed.take());
        self.is_erratic = false;
        let Some(step) = step else { return StepOutcome::Followed };
        if self.script.ops.is_empty() || before.as_ref().is_some_and(|before| before.has_same_ops(&step)) {
            self.script = step;
            return StepOutcome::Recorded;
        }
        (self.is_erratic, self.last_departed) = (before.is_some(), Some(step));
        StepOutcome::Departed
    }

    fn depart(&mut self) -> &mut Script {
        self.departed.get_or_insert_with(|| Script { ops: self.script.ops[..self.position].to_vec() })
    }
}
