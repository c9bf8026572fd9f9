#!/bin/sh
# A rustdoc that may write JSON on stable Rust. Given to Cargo itself, the variable would rebuild every dependency.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
