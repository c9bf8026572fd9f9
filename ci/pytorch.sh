#!/bin/sh
# Usage: ci/pytorch.sh VERSION
# Installs that PyTorch, with CUDA, into a cached virtual environment of about 5 GB, and prints its Python.
set -eu

case ${1-} in
"" | *[!0-9.]*)
  echo "ci/pytorch.sh: give a PyTorch version, such as 2.11.0" >&2
  exit 2
  ;;
esac
venv=${XDG_CACHE_HOME:-$HOME/.cache}/devheap/torch-$1

if ! "$venv/bin/python" -c "import markdown_it, numpy, pytest, torch, transformers" >/dev/null 2>&1; then
  echo "Installing PyTorch $1 into $venv" >&2
  python3 -m venv "$venv" >&2
  "$venv/bin/pip" install --quiet --disable-pip-version-check \
    "torch==$1" markdown-it-py==4.4.0 numpy==2.4.6 pytest==9.2.0 transformers==5.27.1 >&2
fi
echo "$venv/bin/python"
