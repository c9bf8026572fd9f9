use std::fmt;

use devheap_backend::BackendError;

/// How many hazards keep their text. The first ones are the cause, and the rest mostly follow from them.
const KEPT_HAZARDS: usize = 100;

/// A broken rule, which on a real device could corrupt memory or crash.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hazard {
    /// Which rule.
    pub kind: HazardKind,
    /// The method that broke it.
    pub call: &'static str,
    /// The bytes, streams and handles involved.
    pub detail: String,
}

/// The rules that the simulator checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HazardKind {
    /// Nothing orders two accesses to the same bytes, and one of them writes. A claim counts as a write.
    Race,
    /// A block was claimed while some of its bytes belonged to another claim.
    DoubleClaim,
    /// Pages were unmapped while claimed, or before the host knew that their accesses had ended.
    EarlyUnmap,
    /// Memory was released while claimed, or before the host knew that its accesses had ended.
    EarlyRelease,
    /// An access to memory that is unmapped, released or outside its region. It was refused.
    InvalidAccess,
    /// A dead handle, or an argument against the rules of the call. It was refused.
    Misuse,
    /// A call that would spoil a graph capture: any query, host wait, unmap or release of memory while one is
    /// under way, or a call that crosses its border. The latter was refused.
    Capture,
}

impl fmt::Display for HazardKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Race => "race",
            Self::DoubleClaim => "double claim",
            Self::EarlyUnmap => "early unmap",
            Self::EarlyRelease => "early release",
            Self::InvalidAccess => "invalid access",
            Self::Misuse => "misuse",
            Self::Capture => "spoilt capture",
        })
    }
}

impl fmt::Display for Hazard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}: {}", self.kind, self.call, self.detail)
    }
}

/// Why a call was not carried out.
#[derive(Debug)]
pub(crate) enum Refusal {
    /// The caller broke a rule.
    Hazard(HazardKind, String),
    /// A correct call failed.
    Error(BackendError),
}

pub(crate) type Checked<T = ()> = Result<T, Refusal>;

impl From<BackendError> for Refusal {
    fn from(error: BackendError) -> Self {
        Self::Error(error)
    }
}

/// Returns from a [`Checked`] function with a hazard of the given kind.
macro_rules! refuse {
    ($kind:ident, $($detail:tt)+) => {
        return Err($crate::hazard::Refusal::Hazard($crate::HazardKind::$kind, format!($($detail)+)))
    };
}
pub(crate) use refuse;

#[derive(Debug, Default)]
pub(crate) struct HazardLog {
    /// The method that is being carried out.
    pub call: &'static str,
    pub kept: Vec<Hazard>,
    pub count: u64,
}

impl HazardLog {
    pub fn report(&mut self, kind: HazardKind, detail: String) {
        self.count += 1;
        if self.kept.len() < KEPT_HAZARDS {
            let hazard = Hazard { kind, call: self.call, detail };
            log::error!("{hazard}");
            self.kept.push(hazard);
        }
    }

    /// Reports the refusal if it is the caller's fault, and gives the error that the caller sees.
    pub fn answer(&mut self, refusal: Refusal) -> BackendError {
        match refusal {
            Refusal::Error(error) => error,
            Refusal::Hazard(kind, reason) => {
                self.report(kind, reason.clone());
                BackendError::Failed { call: self.call, reason }
            }
        }
    }
}
