import csv
import gzip
import os
import subprocess
import sys
import textwrap

import pytest

import devheap

PRELUDE = """\
import os, sys, threading
import numpy as np
import devheap
from numpy._core.multiarray import get_handler_name
MIB = 1 << 20
def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
"""


class Sandbox:
    """Runs each program in a process of its own: an allocator is installed for good."""

    def __init__(self, folder):
        self.folder = folder
        package_parent = os.path.dirname(os.path.dirname(devheap.__file__))
        self.env = {**os.environ, "PYTHONPATH": package_parent}

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))

    def python(self, *args, **env):
        return subprocess.run(
            [sys.executable, *args],
            cwd=self.folder,
            env={**self.env, **env},
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )

    def check(self, source):
        """The program must end well and in silence."""
        self.write("program.py", PRELUDE + textwrap.dedent(source))
        done = self.python("program.py")
        assert (done.returncode, done.stderr) == (0, "")

    def command_line(self, *args):
        """What the wheel's `devheap` script does."""
        return "-c", "import sys, devheap._command as c; sys.exit(c.main())", *args

    def rows(self, name):
        opener = gzip.open if name.endswith(".gz") else open
        with opener(self.folder / name, "rt") as file:
            return list(csv.DictReader(file))

    def sizes(self, name):
        return [int(row["size"]) for row in self.rows(name) if row["action"] == "alloc"]


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)
