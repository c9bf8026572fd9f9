use std::fmt::Display;
use std::path::Path;

use devheap::backend::BackendError;
use devheap::host::AddressLimit;

use crate::terminal::escaped;

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It did what was asked.
    Done = 0,
    /// The job does not fit the device.
    DoesNotFit = 1,
    /// A file or an option is wrong.
    BadInput = 2,
    /// The device failed, or corruption was found.
    Broken = 3,
}

impl Status {
    /// The process's exit status.
    pub fn code(self) -> u8 {
        self as u8
    }
}

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// Why a command stopped with no report.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{0}")]
    DoesNotFit(String),
    #[error("{0}")]
    BadInput(String),
    #[error("{0}")]
    Broken(String),
}

impl Failure {
    /// A file cannot be used. Its name prints escaped.
    pub(crate) fn in_file(path: &Path, cause: impl Display) -> Self {
        Self::BadInput(format!("{path:?}: {cause}"))
    }

    pub(crate) fn status(&self) -> Status {
        match self {
            Self::DoesNotFit(_) => Status::DoesNotFit,
            Self::BadInput(_) => Status::BadInput,
            Self::Broken(_) => Status::Broken,
        }
    }

    /// Says where it happened.
    pub(crate) fn at(mut self, place: impl Display) -> Self {
        let (Self::DoesNotFit(text) | Self::BadInput(text) | Self::Broken(text)) = &mut self;
        *text = format!("{place}: {text}");
        self
    }
}

impl From<BackendError> for Failure {
    fn from(error: BackendError) -> Self {
        Self::Broken(escaped(error))
    }
}

impl From<devheap::Error> for Failure {
    fn from(error: devheap::Error) -> Self {
        match error {
            devheap::Error::InvalidRequest(_) => Self::BadInput(error.to_string()),
            devheap::Error::OutOfMemory(_) => Self::DoesNotFit(error.to_string()),
            devheap::Error::OutOfHostMemory(_) => {
                let limit = AddressLimit::current().map_or(String::new(), |limit| format!("; {limit}"));
                Self::BadInput(format!("out of host memory: {error}{limit}; try a larger --scale"))
            }
            devheap::Error::Device(error) => error.into(),
            _ => Self::Broken(error.to_string()),
        }
    }
}
