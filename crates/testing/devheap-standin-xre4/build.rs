//! Gives the library the vendor's soname, and keeps it loaded for as long as its threads may run.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg=-Wl,-soname,libxpurt.so.1,-z,nodelete,-Bsymbolic");
}
