//! What one check found on one device. All of it is plain text.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Passed,
    /// There are figures, and no target to hold them to.
    Measured,
    /// Nothing went wrong, but a speed target was missed.
    Missed,
    /// The check does not apply here.
    Skipped,
    /// The run's deadline came before the check's end.
    LeftOut,
    Failed,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Passed => "passed",
            Self::Measured => "measured",
            Self::Missed => "missed its target",
            Self::Skipped => "skipped",
            Self::LeftOut => "left out",
            Self::Failed => "FAILED",
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub summary: String,
    /// Labels and their values.
    pub details: Vec<(String, String)>,
    /// Captions, each with lines that are shown as they are.
    pub listings: Vec<(String, String)>,
}

impl Finding {
    pub fn new(verdict: Verdict, summary: impl fmt::Display) -> Self {
        Self { verdict, summary: summary.to_string(), details: Vec::new(), listings: Vec::new() }
    }

    /// Passed with `summary` if there are no faults, and otherwise failed with them.
    pub fn unless(faults: &[String], summary: impl fmt::Display) -> Self {
        match faults {
            [] => Self::new(Verdict::Passed, summary),
            _ => Self::new(Verdict::Failed, faults.join("; ")),
        }
    }

    pub fn with(mut self, label: impl fmt::Display, value: impl fmt::Display) -> Self {
        self.details.push((label.to_string(), value.to_string()));
        self
    }
}

/// Fine enough to show a difference of one page.
pub fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", bytes.div_ceil(1 << 20))
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

#[cfg(test)]
impl Finding {
    #[track_caller]
    pub fn assert_is(&self, verdict: Verdict, phrase: &str) {
        assert!(self.verdict == verdict && self.summary.contains(phrase), "{self:#?}");
    }
}
