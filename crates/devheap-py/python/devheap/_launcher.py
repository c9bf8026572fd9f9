"""Runs an unchanged Python program with devheap's allocator installed."""

import argparse
import atexit
import importlib
import importlib.util
import os
import sys
import threading
from functools import partial
from types import ModuleType

from . import _native, _program, _steps, numpy
from ._imports import after_import

LIBRARY_OF = {"cuda": "torch", "cpu": "torch", "numpy": "numpy"}
MEMORY_OF = {
    "cuda": "PyTorch's CUDA memory",
    "cpu": "PyTorch's CPU tensors",
    "numpy": "NumPy's arrays",
}

_imported: set[str] = set()


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        parser.error("name a script, or a module after -m")
    prepare = _program.prepare_module if options.m else _program.prepare_script
    try:
        program = prepare(words[0], words[1:])
    except OSError as error:
        parser.error(f"cannot open {words[0]!r}: {error.strerror}")

    targets = list(dict.fromkeys(options.install))
    libraries = {LIBRARY_OF[target] for target in targets} or {_default_library()}
    for library in sorted(libraries):
        if not importlib.util.find_spec(library):
            needed = library if targets else "torch or numpy"
            parser.error(f"this Python has no {needed} to install the allocator in")
    if options.record is not None:
        # As after `--record train.py config.yaml`, with the trace's name forgotten.
        if options.record.endswith(".py") or options.record == words[0]:
            parser.error(f"--record would overwrite the program {options.record!r}")
        try:
            _record_until_exit(options.record)
        except OSError as error:
            parser.error(f"cannot write {options.record!r}: {error.strerror}")

    for library in sorted(libraries):
        chosen = [target for target in targets if LIBRARY_OF[target] == library]
        after_import(library, partial(_install, chosen, options.learn))
        atexit.register(_say_if_unused, library, os.getpid())
    if options.steps:
        after_import("torch", lambda _: _steps.follow_optimizers())
    else:
        _steps.leave_to_program()
    _program.run(program)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m devheap",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--install",
        action="append",
        choices=list(MEMORY_OF),
        default=[],
        help="what to serve: PyTorch's CUDA memory, its CPU tensors, or NumPy's arrays;"
        " may be repeated (default: the first of these that this machine has)",
    )
    parser.add_argument(
        "--learn",
        action="store_true",
        help="serve a step that repeats from a plan; host memory is then kept until"
        " devheap.trim()",
    )
    parser.add_argument(
        "--record",
        metavar="FILE",
        help="write a trace for `devheap replay`; under torchrun, run.csv becomes"
        " run.rank0.csv, run.rank1.csv and so on",
    )
    parser.add_argument(
        "--no-steps",
        dest="steps",
        action="store_false",
        help="do not mark a step after each step of a PyTorch optimizer",
    )
    parser.add_argument("-m", action="store_true", help="run a module, not a script")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _default_library() -> str:
    return "torch" if importlib.util.find_spec("torch") else "numpy"


def _default_target(library: ModuleType) -> str:
    if library.__name__ == "numpy":
        return "numpy"
    # Unlike `is_available`, this asks NVML, and so does not start CUDA.
    return "cuda" if library.version.cuda and library.cuda.device_count() else "cpu"


def _install(targets: list[str], learn: bool, library: ModuleType) -> None:
    _imported.add(library.__name__)
    for target in targets or [_default_target(library)]:
        try:
            if target == "numpy":
                numpy.install(learn=learn)
            else:
                importlib.import_module("devheap.torch").install(target, learn=learn)
        except (RuntimeError, OSError, ImportError) as error:
            # An exception from an import is often caught and taken for a missing library.
            _say(f"--install {target} failed: {error}")
            if threading.current_thread() is not threading.main_thread():
                os._exit(2)
            raise SystemExit(2) from error
        _say(f"serving {MEMORY_OF[target]}")
        if target == "numpy" and not _is_main_context():
            _say("only in the thread or task that imported numpy: import it at the top")


def _is_main_context() -> bool:
    asyncio = sys.modules.get("asyncio")
    in_task = asyncio is not None and asyncio._get_running_loop() is not None
    return threading.current_thread() is threading.main_thread() and not in_task


def _record_until_exit(path: str) -> None:
    path = os.path.abspath(path)
    if "WORLD_SIZE" in os.environ and os.environ.get("RANK", "").isdecimal():
        path = os.fspath(_native.tagged_path(path, f"rank{os.environ['RANK']}"))
    _native.start_recording(path)
    # This runs after the program's threads and its own exit handlers.
    atexit.register(_finish_recording)


def _finish_recording() -> None:
    try:
        traces = _native.finish_recording()
    except OSError as error:
        _say(f"the trace {error.filename!r} is incomplete: {error.strerror}")
        return
    for heap, path in traces or []:
        _say(f"recorded {heap} in {os.fspath(path)!r}")


def _say_if_unused(library: str, process: int) -> None:
    if library not in _imported and os.getpid() == process:
        _say(f"the program did not import {library}; --install chooses what to serve")


def _say(message: str) -> None:
    # One write, so that the lines of several ranks do not mix.
    print(f"devheap: {message}\n", end="", file=sys.stderr, flush=True)
