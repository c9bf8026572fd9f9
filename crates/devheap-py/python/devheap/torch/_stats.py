"""A heap's counters, in the shape of `torch.cuda.memory_stats_as_nested_dict`."""

from __future__ import annotations

from typing import Any

from devheap import _native

_FIELDS = ("current", "peak", "allocated", "freed")


def nested(device: int) -> dict[str, Any]:
    figures, out_of_memory_errors, retries, synchronizations = (
        _native.torch_cuda_counters(device)
    )

    def figure(name: str | None = None) -> dict[str, int]:
        return dict(zip(_FIELDS, figures[name] if name else (0, 0, 0, 0)))

    def pools(
        total: str | None = None, large: str | None = None, small: str | None = None
    ) -> dict[str, Any]:
        return {
            "all": figure(total),
            "large_pool": figure(large),
            "small_pool": figure(small),
        }

    stats: dict[str, Any] = {
        "num_ooms": out_of_memory_errors,
        "num_alloc_retries": retries,
        "num_sync_all_streams": synchronizations,
        "num_device_alloc": figure("reserved_count")["allocated"],
        "num_device_free": figure("reserved_count")["freed"],
        # All sizes share the heap's memory.
        "segment": pools("reserved_count", "reserved_count"),
        "reserved_bytes": pools("reserved_bytes", "reserved_bytes"),
        # These describe workings of PyTorch's own allocator that a heap does not have.
        "num_oom_rejections": 0,
        "max_split_size": -1,
        "inactive_split": pools(),
        "inactive_split_bytes": pools(),
        "oversize_allocations": figure(),
        "oversize_segments": figure(),
    }
    for key in ("allocation", "active"):
        stats[key] = pools("live_count", "large_count", "small_count")
    for key in ("allocated_bytes", "active_bytes", "requested_bytes"):
        stats[key] = pools("live_bytes", "large_bytes", "small_bytes")
    return stats
