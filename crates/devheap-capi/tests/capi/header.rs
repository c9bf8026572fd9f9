//! The header is what the source generates, and any compiler takes it.

use std::process::Command;
use std::{env, fs};

use crate::program::{STRICT, crate_path, output_of};

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file(crate_path("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(crate_path("src/lib.rs")).generate();
    let mut generated = Vec::new();
    bindings.unwrap().write(&mut generated);

    let path = crate_path("include/devheap.h");
    if env::var_os("DEVHEAP_WRITE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(
        fs::read(path).unwrap() == generated,
        "devheap.h is stale: run this test with DEVHEAP_WRITE_HEADER=1"
    );
}

#[test]
fn it_is_valid_c99_and_cpp11() {
    for language in [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]] {
        let header = crate_path("include/devheap.h");
        output_of(Command::new("cc").args(language).args(STRICT).arg("-fsyntax-only").arg(header));
    }
}
