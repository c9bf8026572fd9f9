#!/bin/sh
# Checks that what is shipped compiles with the oldest Rust that it claims. That Rust must be first on the path:
#     rustup run --install 1.88 ci/msrv.sh
set -eu
cd "$(dirname "$0")/.."

oldest=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
if ! rustc --version | grep -qF "rustc $oldest."; then
  echo "ci/msrv.sh: this needs Rust $oldest, and found $(rustc --version)" >&2
  exit 1
fi

# Every other published crate is a dependency of these.
cargo check --locked --all-features --target-dir target/msrv -p devheap -p devheap-capi -p devheap-cli -p devheap-py
