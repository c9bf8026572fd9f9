"""Allocates 40 GiB from an empty cache, or as much as fits well on a smaller device."""

import itertools
import time
from dataclasses import asdict

import torch
from results import GIB, MIB, Results, Stamped, empty

ROUNDS = 5
STAMPED_TENSORS = 64


def layer(width: int) -> list[int]:
    """The sizes of a transformer layer's weights, at two bytes each."""
    attention, feed_forward, norm = width * width, width * (width * 27 // 10), width
    return [2 * n for n in [norm, *[attention] * 4, norm, *[feed_forward] * 3]]


def repeated(sizes: list[int], total: int) -> list[int]:
    chosen, left = [], total
    for size in itertools.cycle(sizes):
        if size > left:
            break
        chosen.append(size)
        left -= size
    return chosen


def measure(
    name: str, sizes: list[int], rounds: int, seconds: float, results: Results
) -> dict[str, object]:
    allocate, release, ends_at = [], [], time.perf_counter() + seconds
    for _ in range(rounds):
        start = time.perf_counter()
        tensors = [empty(size) for size in sizes]
        torch.cuda.synchronize()
        allocate.append(time.perf_counter() - start)

        reserved = torch.cuda.memory_reserved()
        stride = -(-len(tensors) // STAMPED_TENSORS)
        results.compare_stamps(
            f"a stamp in {name}", [Stamped(tensor) for tensor in tensors[::-stride]]
        )

        start = time.perf_counter()
        del tensors
        torch.cuda.empty_cache()
        release.append(time.perf_counter() - start)
        if torch.cuda.memory_reserved() > reserved // 16:
            raise RuntimeError("empty_cache() kept memory, so no later round is cold")
        if time.perf_counter() > ends_at:
            break
    return {
        "name": name,
        "tensors": len(sizes),
        "live_bytes": sum(sizes),
        "reserved_bytes": reserved,
        "allocate_seconds": allocate,
        "release_seconds": release,
    }


def run(quick: bool, seconds: float) -> dict[str, object]:
    # From the device's size and not from what is free, so that every process gets the same figure.
    capacity = torch.cuda.mem_get_info()[1]
    total = min(GIB if quick else 40 * GIB, capacity * 6 // 10 // (4 * MIB) * 4 * MIB)
    shapes = {
        "a model's weights": repeated(layer(5120), total),
        "one tensor": [total],
        "tensors of 4 MiB": repeated([4 * MIB], total),
    }
    # Starting CUDA and the allocator is not part of the time.
    Stamped(empty(MIB)).read()
    torch.cuda.empty_cache()

    results, rounds = Results(), 2 if quick else ROUNDS
    measured = [
        measure(name, sizes, rounds, seconds / len(shapes), results)
        for name, sizes in shapes.items()
    ]
    return {"shapes": measured, "results": asdict(results)}
