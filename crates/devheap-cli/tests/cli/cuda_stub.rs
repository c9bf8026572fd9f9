//! CUDA toolkits have a `libcuda.so` that is only for linking against, and its folder is often on the library path.

use std::process::Command;
use std::{env, fs};

use crate::{Job, expect};

#[test]
fn a_toolkits_stub_does_not_hide_the_driver() {
    let job = Job::new("alloc,1,4096,0");
    let (source, stub) = (job.path("stub.c"), job.path("libcuda.so"));
    fs::write(&source, "int cuInit(unsigned flags) { return 34; }").unwrap();
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so", "-o"]).arg(&stub).arg(source);
    assert!(compile.status().unwrap().success());

    // The second folder has the driver, under the one name that its installer is sure to give it.
    let path = env::join_paths([job.path(""), devheap_standin::pytorch_directory()]).unwrap();
    // Once the stub is loaded, it is what cudarc finds.
    for preloaded in [None, Some(("LD_PRELOAD", &stub))] {
        let mut replay = job.command("replay trace.csv --backend cuda --verify");
        let (out, _) = expect(replay.env("LD_LIBRARY_PATH", &path).envs(preloaded).output().unwrap(), 0);
        assert!(out.contains("stand-in"), "{out}");
    }
}
