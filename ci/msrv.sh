#!/bin/sh
# Checks that what is shipped compiles with the oldest Rust that it claims. Unless that Rust is first on the path,
# as under `rustup run`, it is installed from conda-forge into the user's cache.
set -eu
cd "$(dirname "$0")/.."

oldest=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/devheap/rust-$oldest
PATH=$prefix/bin:$PATH

is_oldest() {
  rustc --version | grep -qF "rustc $oldest."
}

if ! is_oldest; then
  micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "rust=$oldest" || true
  hash -r
  if ! is_oldest; then
    echo "ci/msrv.sh: this needs Rust $oldest. Install micromamba, or run: rustup run --install $oldest ci/msrv.sh" >&2
    exit 1
  fi
fi

# Every other published crate is a dependency of these.
cargo check --locked --quiet --all-features --target-dir target/msrv -p devheap -p devheap-capi -p devheap-cli -p devheap-py
echo "Everything compiles with $(rustc --version)."
