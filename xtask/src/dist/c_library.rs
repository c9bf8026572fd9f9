//! The tarball of libdevheap, which works wherever it is unpacked.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::outside::Outside;
use super::{Dist, VERSION};
use crate::build;
use crate::licences::NOTICES_FILE;

const SOURCE: &str = "crates/devheap-capi";
const SONAME: &str = "libdevheap.so.0";
const DOCS: &str = "share/doc/devheap";
const EXAMPLE: &str = "two_streams.c";

pub fn build(sh: &Shell, dist: &Dist) -> Result<PathBuf> {
    // Without the rlib, which only the tests use, Cargo optimises across crates.
    let build =
        cmd!(sh, "cargo rustc --locked --release --package devheap-capi --crate-type cdylib,staticlib");
    let files = build::files(build)?;
    let built = |name| files.iter().find(|file| file.ends_with(name)).with_context(|| format!("no {name}"));

    let name = format!("libdevheap-{VERSION}-{}", dist.packages.platform);
    let stage = sh.create_temp_dir()?;
    let prefix = stage.path().join(&name);
    let lib = sh.create_dir(prefix.join("lib"))?;
    sh.copy_file(built("libdevheap_capi.a")?, lib.join("libdevheap.a"))?;
    sh.copy_file(built("libdevheap_capi.so")?, lib.join(SONAME))?;
    symlink(SONAME, lib.join("libdevheap.so"))?;
    let pkg_config = sh.read_file(format!("{SOURCE}/devheap.pc.in"))?.replace("@VERSION@", VERSION);
    sh.write_file(lib.join("pkgconfig/devheap.pc"), pkg_config)?;
    sh.copy_file(format!("{SOURCE}/include/devheap.h"), sh.create_dir(prefix.join("include"))?)?;

    let docs = sh.create_dir(prefix.join(DOCS))?;
    sh.copy_file("LICENSE", &docs)?;
    sh.copy_file(format!("{SOURCE}/examples/{EXAMPLE}"), &docs)?;
    sh.write_file(docs.join(NOTICES_FILE), dist.notices(sh, "devheap-capi")?)?;

    let (tarball, stage) = (dist.folder.join(format!("{name}.tar.gz")), stage.path());
    cmd!(sh, "tar --create --gzip --owner=0 --group=0 --file {tarball} --directory {stage} {name}").run()?;
    Ok(tarball)
}

/// Compiles the example against each library, with what pkg-config says, and runs it.
pub fn check(outside: &Outside, tarball: &Path) -> Result<()> {
    let sh = &outside.folder("c")?;
    let here = sh.current_dir();
    cmd!(sh, "tar --extract --strip-components=1 --file {tarball}").run()?;
    sh.set_var("PKG_CONFIG_PATH", here.join("lib/pkgconfig"));
    let lib = cmd!(sh, "pkg-config --variable=libdir devheap").read()?;

    let shared = (format!("-Wl,-rpath,{lib}"), None);
    let archive = (format!("{lib}/libdevheap.a"), Some("--static"));
    for (library, linkage) in [shared, archive] {
        let flags = cmd!(sh, "pkg-config --cflags --libs {linkage...} devheap").read()?;
        let flags = flags.split_whitespace();
        cmd!(sh, "cc {DOCS}/{EXAMPLE} -o example {library} -Wl,--as-needed {flags...}").run()?;
        let needed = cmd!(sh, "readelf --dynamic example").read()?;
        ensure!(needed.contains(SONAME) == linkage.is_none(), "it links the wrong library:\n{needed}");
        for device in ["host", "cuda:0"] {
            cmd!(sh, "{here}/example {device}").run()?;
        }
    }
    Ok(())
}
