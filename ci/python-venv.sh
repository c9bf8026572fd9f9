#!/bin/sh
# Usage: ci/python-venv.sh NAME PACKAGE==VERSION...
# Installs the packages into a cached virtual environment, and prints the folder that holds its programs.
set -eu

venv=${XDG_CACHE_HOME:-$HOME/.cache}/devheap/$1
shift

if [ "$(cat "$venv/installed" 2>/dev/null)" != "$*" ]; then
  python3 -m venv --clear "$venv" >&2
  "$venv/bin/pip" install --quiet --disable-pip-version-check "$@" >&2
  echo "$*" >"$venv/installed"
fi
echo "$venv/bin"
