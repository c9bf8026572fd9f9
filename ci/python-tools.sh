#!/bin/sh
# Installs ruff and mypy into a cached virtual environment, and prints the folder that holds them.
set -eu

tools="ruff==0.17.8 mypy==2.5.0"
venv=${XDG_CACHE_HOME:-$HOME/.cache}/devheap/python-tools

if [ "$(cat "$venv/installed" 2>/dev/null)" != "$tools" ]; then
  python3 -m venv --clear "$venv" >&2
  "$venv/bin/pip" install --quiet --disable-pip-version-check $tools >&2
  echo "$tools" >"$venv/installed"
fi
echo "$venv/bin"
