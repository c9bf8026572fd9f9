//! Finds the libraries that Cargo built, and loads them.

use std::ffi::{CStr, CString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use devheap_standin_core::Controls;

use crate::Standin;

static LOADED: [OnceLock<Standin>; 3] = [const { OnceLock::new() }; 3];

/// One of the stand-in libraries, loaded or not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Library {
    /// The CUDA driver.
    Cuda,
    /// The older XPU runtime.
    Xre4,
    /// The newer XPU runtime.
    Xre5,
}

impl Library {
    /// The vendor's name for the library.
    pub fn soname(self) -> &'static str {
        match self {
            Self::Cuda => "libcuda.so",
            Self::Xre4 => "libxpurt.so.1",
            Self::Xre5 => "libxpurt.so.2",
        }
    }

    /// A directory that holds only this library, under the vendor's names, for a child's `LD_LIBRARY_PATH`.
    pub fn directory(self) -> PathBuf {
        match self {
            Self::Cuda => self.links("standin", &[self.soname(), "libcuda.so.1"]),
            _ => self.links("standin", &[self.soname()]),
        }
    }

    /// A directory beside the library, in which each of `names` leads to it.
    pub(crate) fn links(self, extension: &str, names: &[&str]) -> PathBuf {
        let built = self.path();
        let directory = built.with_extension(extension);
        fs::create_dir_all(&directory).expect("cannot create the stand-in's directory");
        let target = Path::new("..").join(built.file_name().expect("the library is a file"));
        for name in names {
            if let Err(error) = std::os::unix::fs::symlink(&target, directory.join(name)) {
                assert!(error.kind() == ErrorKind::AlreadyExists, "cannot link the stand-in: {error}");
            }
        }
        directory
    }

    /// Loads the library into this process, once.
    pub fn load(self) -> &'static Standin {
        LOADED[self as usize].get_or_init(|| self.open(&self.path()))
    }

    /// Loads a copy of the library that lacks the function `symbol`, as an old driver would.
    ///
    /// # Panics
    /// If the library is loaded already, or has no such function.
    pub fn load_without(self, symbol: &str) -> &'static Standin {
        let mut image = fs::read(self.path()).expect("cannot read the stand-in");
        let name = format!("\0{symbol}\0");
        // The dynamic string table comes first in the file; a changed letter there hides the symbol.
        let found = image.windows(name.len()).position(|window| window == name.as_bytes());
        image[found.unwrap_or_else(|| panic!("{self:?} has no {symbol}")) + 1] = b'?';
        let copy =
            tempfile::NamedTempFile::new_in(self.directory().join("..")).expect("cannot create a file");
        fs::write(&copy, image).expect("cannot copy the stand-in");
        assert!(LOADED[self as usize].set(self.open(copy.path())).is_ok(), "{self:?} is loaded already");
        self.load()
    }

    pub(crate) fn loaded() -> impl Iterator<Item = &'static Standin> {
        LOADED.iter().filter_map(OnceLock::get)
    }

    /// The file. Cargo leaves it in `deps`, which is beside a program, and beside the folder of a test or an example.
    /// A doctest lies elsewhere, and has `deps` on its library path.
    pub fn path(self) -> PathBuf {
        let file = format!("libdevheap_standin_{self:?}.so").to_lowercase();
        let program = env::current_exe().expect("the program has a path");
        let library_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders =
            program.ancestors().map(|above| above.join("deps")).chain(env::split_paths(&library_path));
        let found = folders.map(|folder| folder.join(&file)).find(|path| path.exists());
        found.unwrap_or_else(|| panic!("no deps/{file} above {}", program.display()))
    }

    fn open(self, path: &Path) -> Standin {
        let name = CString::new(path.as_os_str().as_bytes()).expect("a path has no NUL");
        // SAFETY: the library is ours, and runs nothing when it is loaded.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        // SAFETY: after a failure, dlerror returns a string.
        assert!(!handle.is_null(), "{:?}", unsafe { CStr::from_ptr(libc::dlerror()) });
        // SAFETY: the handle is live, and every stand-in exports this symbol with this type.
        let controls: Option<fn() -> &'static dyn Controls> =
            unsafe { std::mem::transmute(libc::dlsym(handle, c"devheap_standin".as_ptr())) };
        Standin::new(self, controls.expect("the library is a stand-in")())
    }
}
