"""The package as a whole, and its `devheap` command."""

import ast
import os
import pathlib
import signal
import subprocess
import sys

import devheap


def test_importing_needs_neither_torch_nor_numpy(sandbox):
    program = """
import sys
sys.modules.update(torch=None, numpy=None)
import devheap
print(devheap.stats())
try:
    devheap.numpy.install()
except ImportError as error:
    print(error.name)
"""
    assert sandbox.python("-c", program).stdout.split() == ["{}", "numpy"]


def test_the_stub_declares_what_the_extension_has():
    stub = pathlib.Path(devheap.__file__).with_name("_native.pyi")
    nodes = ast.parse(stub.read_text()).body
    declared = {node.name for node in nodes if hasattr(node, "name")}
    assert declared == {name for name in dir(devheap._native) if name[0] != "_"}


def test_the_command_reports_and_exits_as_the_rust_one(sandbox):
    version = sandbox.python(*sandbox.command_line("--version"))
    assert version.stdout.split() == ["devheap", devheap.__version__]
    missing = sandbox.python(*sandbox.command_line("replay", "missing.csv"))
    assert missing.returncode == 2 and "missing.csv" in missing.stderr


def test_ctrl_c_stops_the_command(sandbox):
    pipe = sandbox.folder / "endless.csv"
    os.mkfifo(pipe)
    command = subprocess.Popen(
        [sys.executable, *sandbox.command_line("replay", pipe)],
        env=sandbox.env,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    )
    # Opening returns once the command has opened the other end.
    with command, open(pipe, "w"):
        command.send_signal(signal.SIGINT)
        assert command.wait(30) == -signal.SIGINT
