//! Comparing each step with the script, and deciding when to take another step for the script.

use super::Script;
use super::script::Line;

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
    /// Whether the last two steps both departed, in different ways. Taking up a plan costs a round trip of all
    /// resident data, so that waits until the steps settle.
    pub is_erratic: bool,
}

/// How a step compares with those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Followed,
    Departed,
    /// It was the first, or departed just as the one before did. It is the script now.
    Recorded,
}

impl Recorder {
    pub fn with(script: Script) -> Self {
        Self { script, ..Self::default() }
    }

    /// The op's place in the script, unless this step has departed from it.
    pub fn place_of(&self, name: &str, reads: &[u64], writes: &[u64], lens: &[u64]) -> Option<usize> {
        let line = self.script.lines.get(self.position).filter(|_| self.departed.is_none())?;
        line.is(name, reads, writes, lens).then_some(self.position)
    }

    /// Notes an op that has begun, at the place that [`Self::place_of`] gave.
    pub fn note_op(&mut self, place: Option<usize>, name: &str, reads: &[u64], writes: &[u64], lens: &[u64]) {
        if place.is_none() {
            self.depart().lines.push(Line::new(name, reads, writes, lens));
        }
        self.position += 1;
    }

    pub fn note_release(&mut self, key: u64) {
        self.departed.iter_mut().for_each(|departed| _ = departed.release(key));
    }

    pub fn end_step(&mut self) -> Verdict {
        if self.position < self.script.lines.len() {
            self.depart();
        }
        self.position = 0;
        let (step, before) = (self.departed.take(), self.last_departed.take());
        self.is_erratic = false;
        let Some(step) = step else { return Verdict::Followed };
        if self.script.lines.is_empty() || before.as_ref().is_some_and(|before| before.has_same_ops(&step)) {
            self.script = step;
            return Verdict::Recorded;
        }
        (self.is_erratic, self.last_departed) = (before.is_some(), Some(step));
        Verdict::Departed
    }

    fn depart(&mut self) -> &mut Script {
        self.departed.get_or_insert_with(|| Script { lines: self.script.lines[..self.position].to_vec() })
    }
}
