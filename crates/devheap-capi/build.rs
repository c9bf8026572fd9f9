//! Gives the shared library its installed name, and keeps it loaded for as long as its threads may run.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libdevheap.so.0,-z,nodelete");
}
