"""Gives the allocator a reason to take the whole device, and then calls cuBLAS for the first time."""

from dataclasses import asdict

import torch
from results import (
    MIB,
    Results,
    Stamped,
    empty,
    free_bytes,
    give_back_outside,
    small_integers,
    take_outside,
)


def run(_quick: bool, _seconds: float) -> dict[str, object]:
    # What a heap with no budget leaves free while it has idle memory.
    room = min(512 * MIB, torch.cuda.mem_get_info()[1] // 8)
    left, right = small_integers(512, 512), small_integers(512, 512)
    operands = left.cuda(), right.cuda()

    usable = free_bytes() - 2 * room
    size = min(100 * MIB, usable // 32 // MIB * MIB)
    tensors = [empty(size) for _ in range(usable // size)]
    kept = [Stamped(tensor) for tensor in tensors[3::4]]
    del tensors
    # No hole holds one of these, and together they are far more than the driver has left.
    kept += [Stamped(empty(4 * size)) for _ in range(len(kept) // 2)]

    live, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    free, outside = free_bytes(), take_outside(room // 2)
    if outside is not None:
        give_back_outside(outside)
    # However much was left, cuBLAS gets no more than is promised.
    if free >= room + 2 * MIB:
        take_outside((free - room) // (2 * MIB) * 2 * MIB)
    free_before_cublas = free_bytes()

    results, cublas_error = Results(), None
    try:
        product = torch.mm(*operands)
        results.compare_computation("the product", product, left @ right)
    except RuntimeError as error:
        cublas_error = str(error)
    free_after_cublas = free_bytes()
    results.compare_stamps("a stamp", kept)
    return {
        "live_bytes": live,
        "reserved_bytes": reserved,
        "free_bytes": free,
        "free_before_cublas_bytes": free_before_cublas,
        "free_after_cublas_bytes": free_after_cublas,
        "outside_bytes": room // 2,
        "is_outside_granted": outside is not None,
        "cublas_error": cublas_error,
        "results": asdict(results),
    }
