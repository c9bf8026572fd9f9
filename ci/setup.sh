#!/bin/sh
# Installs what `cargo xtask lint` needs and a minimal Rust toolchain lacks.
set -eu

cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
