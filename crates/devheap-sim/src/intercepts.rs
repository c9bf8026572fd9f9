//! A test's own code, waiting to run at the start of a backend call.

use std::fmt;

use crate::Call;

pub(crate) type Action = Box<dyn FnOnce() + Send>;

/// Each action, with its kind of call and how many of those still go through first.
#[derive(Default)]
pub(crate) struct Intercepts(Vec<(Call, u64, Action)>);

impl Intercepts {
    pub fn add(&mut self, call: Call, skip: u64, action: Action) {
        self.0.push((call, skip, action));
    }

    /// Counts a call, and gives up the actions whose turn it is.
    pub fn take_due(&mut self, call: Call) -> Vec<Action> {
        let is_due = |(kind, skip, _): &mut (Call, u64, Action)| {
            *kind == call && skip.checked_sub(1).map(|left| *skip = left).is_none()
        };
        self.0.extract_if(.., is_due).map(|(.., action)| action).collect()
    }
}

impl fmt::Debug for Intercepts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(call, skip, _)| (call, skip))).finish()
    }
}
