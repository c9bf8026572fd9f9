"""Runs NumPy's own tests of numpy._core with and without devheap, and compares them.

This file is also the pytest plugin that notes each test's outcome in those two runs.
"""

import argparse
import collections
import json
import os
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import devheap

QUICK = [
    "api",
    "array_coercion",
    "indexing",
    "item_selection",
    "mem_policy",
    "records",
    "regression",
    "shape_base",
    "stringdtype",
]

# Tests that pass without devheap and must fail with it, each with its reason.
EXPECTED_DIFFERENCES = {}

outcomes = {}
allocations = {}


def pytest_addoption(parser):
    parser.addoption("--handler")
    parser.addoption("--outcomes")


def pytest_configure(config):
    if config.option.handler == "devheap":
        devheap.numpy.install()


def allocation_count():
    return sum(heap["allocations"] for heap in devheap.stats().values())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if get_handler_name() != item.config.option.handler:
        pytest.exit(f"{item.nodeid} would run on {get_handler_name()}")
    before = allocation_count()
    try:
        return (yield)
    finally:
        allocations[item.nodeid] = allocation_count() - before


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        outcome = "xfail" if hasattr(report, "wasxfail") else report.outcome
        outcomes[report.nodeid] = outcome


def pytest_sessionfinish(session):
    noted = json.dumps({"outcomes": outcomes, "allocations": allocations})
    pathlib.Path(session.config.option.outcomes).write_text(noted)


def start(handler, selection, folder):
    here = pathlib.Path(__file__)
    package_parent = pathlib.Path(devheap.__file__).parents[1]
    env = {
        **os.environ,
        "PYTHONPATH": f"{here.parent}{os.pathsep}{package_parent}",
        # Some tests build an extension with this environment's meson.
        "PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}",
        "PYTHONHASHSEED": "0",
        # Otherwise what is skipped depends on the memory that is free at that moment.
        "NPY_AVAILABLE_MEM": "3GB",
    }
    root = pathlib.Path(np.__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--rootdir={root}"]
    command += ["-p", "no:cacheprovider", "-p", here.stem, f"--handler={handler}"]
    command += ["--outcomes=outcomes.json", "--basetemp=temp", *selection]
    folder.mkdir()
    with open(folder / "log", "w") as log:
        return subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)


def finish(process, folder):
    process.wait()
    log = (folder / "log").read_text(errors="replace")
    if process.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(f"{log}\nthe run on {folder.name} ended with {process.returncode}")
    return {**json.loads((folder / "outcomes.json").read_text()), "log": log}


def differences(theirs, ours):
    for test in sorted(theirs.keys() | ours.keys()):
        expected = theirs.get(test)
        if expected == "passed" and test in EXPECTED_DIFFERENCES:
            print(f"expected to differ: {test}: {EXPECTED_DIFFERENCES[test]}")
            expected = "failed"
        if ours.get(test) != expected:
            yield f"{test}: {theirs.get(test)} without devheap, {ours.get(test)} with it"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="run all, slow ones too")
    tests = pathlib.Path(np.__file__).parent / "_core" / "tests"
    quick = ["-m", "not slow", *(tests / f"test_{name}.py" for name in QUICK)]
    selection = [tests] if parser.parse_args().full else quick

    with tempfile.TemporaryDirectory() as scratch:
        folders = [pathlib.Path(scratch, it) for it in ("default_allocator", "devheap")]
        runs = [(start(folder.name, selection, folder), folder) for folder in folders]
        for process, _ in runs:
            process.wait()
        theirs, ours = (finish(*run) for run in runs)

    for name, run in [("NumPy's allocator", theirs), ("devheap", ours)]:
        counts = dict(collections.Counter(run["outcomes"].values()).most_common())
        print(f"NumPy {np.__version__} on {name}: {counts}")
    served = [count for count in ours["allocations"].values() if count]
    print(f"devheap served {sum(served):,} allocations in {len(served):,} tests")

    if problems := list(differences(theirs["outcomes"], ours["outcomes"])):
        sys.exit("\n".join([ours["log"], *problems]))
    if 2 * len(served) <= len(ours["allocations"]):
        sys.exit("most tests never reached devheap's handler")


if __name__ == "__main__":
    main()
