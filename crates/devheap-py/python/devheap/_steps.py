"""Marking the steps of a PyTorch program that does not mark its own."""

import functools
import importlib
import weakref

from . import _native

_is_left_to_program = False
_leader: weakref.ref[object] | None = None


@functools.cache
def follow_optimizers() -> None:
    """Marks a step after each step of an optimizer. Calling it again does nothing."""
    optimizer = importlib.import_module("torch.optim.optimizer")
    optimizer.register_optimizer_step_post_hook(_after_step)


def leave_to_program() -> None:
    """From now on no optimizer marks a step."""
    global _is_left_to_program
    _is_left_to_program = True


def _after_step(optimizer: object, _arguments: object, _keywords: object) -> None:
    """Only the first optimizer counts, for as long as it lives: an iteration may have several."""
    global _leader
    if _leader is None or _leader() is None:
        _leader = weakref.ref(optimizer)
    if _leader() is optimizer and not _is_left_to_program:
        _native.mark_step()
