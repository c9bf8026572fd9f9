"""Fills the device until PyTorch raises its out-of-memory error, and then goes on."""

import re
from dataclasses import asdict

import torch
from results import (
    GIB,
    MIB,
    Results,
    Stamped,
    empty,
    free_bytes,
    small_integers,
    take_outside,
)

UNITS = {"B": 1, "KiB": 1 << 10, "MiB": MIB, "GiB": GIB, "TiB": 1 << 40}


def fill(size: int, tensors: list[Stamped]) -> str:
    """Adds tensors until one is refused, and returns the error's message."""
    for _ in range(torch.cuda.mem_get_info()[1] // size + 1):
        try:
            tensors.append(Stamped(empty(size)))
        except torch.OutOfMemoryError as error:
            return str(error)
    raise RuntimeError("more than the whole device was handed out with no error")


def claimed(word: str, message: str) -> int:
    """The most bytes that the message calls by this word."""
    figures = re.findall(rf"([\d.]+) ({'|'.join(UNITS)}) (?:is )?{word}", message)
    if not figures:
        raise RuntimeError(f"the error does not say what is {word}: {message}")
    return max(int(float(number) * UNITS[unit]) for number, unit in figures)


def run(_quick: bool, _seconds: float) -> dict[str, object]:
    left, right = small_integers(512, 512), small_integers(512, 512)
    operands = left.cuda(), right.cuda()
    # As in a job that has run for a while, the libraries have started before memory runs out.
    torch.relu(torch.mm(*operands)).cpu()
    Stamped(empty(MIB)).read()
    # An error that calls this memory free is then found out.
    take_outside(min(512 * MIB, free_bytes() // 4))
    live_before = torch.cuda.memory_allocated()
    free_without_heap = free_bytes() + torch.cuda.memory_reserved()

    size = min(GIB, free_bytes() // 32 // MIB * MIB)
    large: list[Stamped] = []
    small: list[Stamped] = []
    fill(size, large)
    message = fill(size // 32, small)
    refusal = {
        "requested_bytes": size // 32,
        "live_bytes": live_before + sum(each.tensor.nbytes for each in large + small),
        "claimed_live_bytes": claimed("live", message),
        "claimed_free_bytes": claimed("free", message),
        "claimed_reserved_bytes": torch.cuda.memory_reserved(),
        "driver_taken_bytes": max(free_without_heap - free_bytes(), 0),
        "driver_free_bytes": free_bytes(),
    }

    del large[1::2]
    # A tensor of twice the size fits no hole, so pages have to move.
    larger = [Stamped(empty(2 * size)) for _ in range(len(large) // 4)]
    results = Results()
    results.compare_computation(
        "the product", torch.relu(torch.mm(*operands)), torch.relu(left @ right)
    )
    results.compare_stamps("a stamp from before the error", large + small)
    results.compare_stamps("a stamp from after the error", larger)
    return {"message": message, "refusal": refusal, "results": asdict(results)}
