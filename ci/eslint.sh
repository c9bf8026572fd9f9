#!/bin/sh
# Installs the ESLint that ci/eslint pins into the cache, and prints the folder that holds its packages.
set -eu

pins=$(dirname "$0")/eslint
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/devheap/eslint

if ! command -v npm >/dev/null; then
  echo "ci/eslint.sh: npm is missing. Install Node.js 20.19, 22.13, 24 or later, which comes with it." >&2
  exit 1
fi

if ! cmp -s "$pins/package-lock.json" "$prefix/installed"; then
  rm -rf "$prefix"
  mkdir -p "$prefix"
  cp "$pins/package.json" "$pins/package-lock.json" "$prefix"
  (cd "$prefix" && npm ci --include=dev --engine-strict --ignore-scripts --no-audit --no-fund) >&2
  cp "$pins/package-lock.json" "$prefix/installed"
fi
echo "$prefix/node_modules"
