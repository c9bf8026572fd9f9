//! Where the bytes go when a user names a file to write.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// What the path of an output stands for.
#[derive(Debug)]
pub enum Destination {
    /// A file that the process was given open, as with `>> job.log`, under a name such as `/dev/stdout` or `/dev/fd/3`.
    /// What it holds is not ours to replace, so writes to this handle follow that.
    Inherited(File),
    /// An absolute path with no link in it. The file need not exist.
    Path(PathBuf),
}

impl Destination {
    /// Follows links as opening the path would, even to a file that is not there yet. It creates nothing.
    pub fn of(path: &Path) -> io::Result<Self> {
        match fs::metadata(path) {
            Ok(file) => {
                if let Some(stream) = standard_stream(&file) {
                    return Ok(Self::Inherited(stream));
                }
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            // A loop of links is among these, so the search below ends.
            Err(error) => return Err(error),
        }
        let mut path = std::path::absolute(path)?;
        loop {
            let Some((folder, name)) = path.parent().zip(path.file_name()) else {
                // Only a folder's path has no name at its end.
                return path.canonicalize().map(Self::Path);
            };
            let folder = folder.canonicalize()?;
            path = folder.join(name);
            if folder.starts_with("/proc") && folder.ends_with("fd") {
                return File::options().append(true).open(path).map(Self::Inherited);
            }
            if !path.is_symlink() {
                return Ok(Self::Path(path));
            }
            path = folder.join(path.read_link()?);
        }
    }
}

/// Whether the two describe one file, under whatever names.
pub fn is_same_file(first: &Metadata, second: &Metadata) -> bool {
    (first.dev(), first.ino()) == (second.dev(), second.ino())
}

/// Standard output or standard error, if it goes to `file`. The handle shares the stream's position. One that was opened
/// anew would not, and the next thing printed would overwrite what it wrote.
fn standard_stream(file: &Metadata) -> Option<File> {
    [io::stdout().as_fd(), io::stderr().as_fd()]
        .into_iter()
        .filter_map(|stream| stream.try_clone_to_owned().map(File::from).ok())
        .find(|stream| stream.metadata().is_ok_and(|stream| is_same_file(&stream, file)))
}
