//! What one check found on one device. All of it is plain text.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Passed,
    /// There are figures, and no target to hold them to.
    Measured,
    Skipped,
    Failed,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Passed => "passed",
            Self::Measured => "measured",
            Self::Skipped => "skipped",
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
}

impl Finding {
    pub fn new(verdict: Verdict, summary: impl fmt::Display) -> Self {
        Self { verdict, summary: summary.to_string(), details: Vec::new() }
    }

    pub fn with(mut self, label: impl fmt::Display, value: impl fmt::Display) -> Self {
        self.details.push((label.to_string(), value.to_string()));
        self
    }
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}
