"""Running a script or a module as the interpreter itself does.

`runpy`'s public functions do not: they take `__main__` away again before the program's
threads and exit handlers have ended, and these can then not pickle its classes.
"""

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

Program = Callable[[dict[str, object]], None]


def prepare_module(name: str, args: list[str]) -> Program:
    """Sets up the process as `python -m NAME ARGS` does."""
    sys.argv[:] = ["-m", *args]
    return lambda _: _run_module(name, set_argv=True)


def prepare_script(script: str, args: list[str]) -> Program:
    """Sets up the process as `python SCRIPT ARGS` does, or raises OSError."""
    sys.argv[:] = [script, *args]
    path = os.path.join(os.getcwd(), script)
    # `python -m` has put the working directory first, unless -P or -I forbade it.
    may_import_beside = not getattr(sys.flags, "safe_path", sys.flags.isolated)
    if may_import_beside:
        del sys.path[0]

    is_folder_or_zip = pkgutil.get_importer(path) is not None
    if is_folder_or_zip:
        sys.path.insert(0, path)
        return lambda _: _run_module("__main__", set_argv=False)

    if may_import_beside:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    with open(path, "rb") as file:
        source = file.read()

    def program(namespace: dict[str, object]) -> None:
        loader = SourceFileLoader("__main__", path)
        namespace.update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(source, path, "exec", dont_inherit=True), namespace)  # noqa: S102

    return program


def run(program: Program) -> None:
    """Runs it in a new `__main__`. What it raises goes on to the interpreter."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    try:
        program(vars(main))
    except BaseException as error:
        _report_from(error.__traceback__)
        raise


def _run_module(name: str, set_argv: bool) -> None:
    runpy._run_module_as_main(name, set_argv)  # type: ignore[attr-defined]


def _report_from(frames: TracebackType | None) -> None:
    """Makes the coming report of an uncaught exception begin in the program."""
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, _: object) -> None:
        sys.excepthook = report
        report(kind, error.with_traceback(frames), frames)

    sys.excepthook = hook
