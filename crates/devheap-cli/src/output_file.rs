use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::status::{Failure, Result};

/// A file that a command replaces in one step, and only once all else has succeeded.
pub(crate) struct OutputFile(PathBuf);

/// The new contents. Dropping them leaves the old ones.
pub(crate) struct Draft<'a> {
    path: &'a Path,
    temporary: Option<NamedTempFile>,
}

impl OutputFile {
    /// Checks, before any long work, that the file can be written and is not the command's input.
    pub(crate) fn new(path: &Path, input: &Path) -> Result<Self> {
        // A link is written through, not replaced.
        let in_folder =
            || Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?));
        let file = Self(path.canonicalize().ok().or_else(in_folder).unwrap_or_else(|| path.to_owned()));
        if file.0.is_dir() {
            return Err(Failure::in_file(path, "is a folder; name a file"));
        }
        if file.0.is_file() && input.canonicalize().is_ok_and(|input| input == file.0) {
            return Err(Failure::in_file(path, "is the input too; name another file"));
        }
        file.temporary().map_err(|error| cannot_write(path, &error))?;
        Ok(file)
    }

    /// Refuses two outputs of which one would replace the other.
    pub(crate) fn ensure_distinct(files: [&Option<Self>; 2], options: &str) -> Result<()> {
        match files {
            [Some(first), Some(second)] if first.0 == second.0 => {
                Err(Failure::BadInput(format!("{options} name the same file")))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn draft(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Draft<'_>> {
        let attempt = || {
            let temporary = self.temporary()?;
            let file = match &temporary {
                Some(temporary) => temporary.as_file().try_clone()?,
                None => File::options().write(true).open(&self.0)?,
            };
            let mut out = BufWriter::new(file);
            match write(&mut out).and_then(|()| out.flush()) {
                Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error),
                _ => Ok(Draft { path: &self.0, temporary }),
            }
        };
        attempt().map_err(|error| cannot_write(&self.0, &error))
    }

    /// A pipe or a device, such as `/dev/null`, gets none: it is written directly.
    fn temporary(&self) -> io::Result<Option<NamedTempFile>> {
        let permissions = match fs::metadata(&self.0) {
            Ok(existing) if !existing.is_file() => return Ok(None),
            Ok(existing) if existing.permissions().readonly() => {
                return Err(ErrorKind::PermissionDenied.into());
            }
            Ok(existing) => Some(existing.permissions()),
            Err(_) => None,
        };
        let folder = self.0.parent().unwrap_or(Path::new("."));
        let temporary =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
        if let Some(permissions) = permissions {
            temporary.as_file().set_permissions(permissions)?;
        }
        Ok(Some(temporary))
    }
}

impl Draft<'_> {
    pub(crate) fn commit(self) -> Result<()> {
        let Some(temporary) = self.temporary else { return Ok(()) };
        temporary.persist(self.path).map(drop).map_err(|error| cannot_write(self.path, &error.error))
    }
}

/// The error's own text would name the temporary file.
fn cannot_write(path: &Path, error: &io::Error) -> Failure {
    Failure::in_file(path, format_args!("cannot write: {}", error.kind()))
}
