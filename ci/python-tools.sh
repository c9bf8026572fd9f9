#!/bin/sh
# Installs ruff and mypy into a cached virtual environment, and prints the folder that holds them.
exec "$(dirname "$0")/python-venv.sh" python-tools ruff==0.17.8 mypy==2.5.0
