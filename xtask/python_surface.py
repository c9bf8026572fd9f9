"""Prints what the Python package promises, one line for each thing."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from types import ModuleType


def modules(module: ModuleType) -> Iterator[ModuleType]:
    """The module, and those below it whose names have no leading underscore."""
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not child.name.startswith("_"):
            yield from modules(
                importlib.import_module(f"{module.__name__}.{child.name}")
            )


def signature(name: str, function: Callable[..., object]) -> Iterator[str]:
    """A line for each parameter, so that an optional one can be added."""
    whole = inspect.signature(function, eval_str=True)
    parameters = whole.parameters.values()
    required = ", ".join(it.name for it in parameters if it.default is it.empty)
    yield f"{name}({required}) -> {inspect.formatannotation(whole.return_annotation)}"
    for place, it in enumerate(parameters):
        where = "" if it.kind is it.KEYWORD_ONLY else f" {place}"
        yield f"{name}, {it.kind.description}{where}: {it}"


def promises() -> Iterator[str]:
    package = importlib.import_module("devheap")
    yield f"devheap.__version__: {type(package.__version__).__name__}"
    for module in modules(package):
        for name in module.__all__:
            yield from signature(f"{module.__name__}.{name}", getattr(module, name))

    package.numpy.install()
    for heap, counters in package.stats().items():
        for key, value in counters.items():
            yield f"devheap.stats()[{heap!r}][{key!r}]: {type(value).__name__}"

    for action in importlib.import_module("devheap._launcher")._parser()._actions:
        value = "" if action.nargs == 0 else f" {action.metavar or action.dest.upper()}"
        for flag in action.option_strings:
            yield f"python -m devheap {flag}{value}"
            for choice in action.choices or []:
                yield f"python -m devheap {flag} {choice}"


if __name__ == "__main__":
    print(*promises(), sep="\n")
