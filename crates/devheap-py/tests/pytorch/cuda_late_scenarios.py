"""devheap comes too late, so PyTorch's own allocator serves."""

import pytest
import torch
from cuda_rig import MIB, empty, run

import devheap.torch
from devheap.torch import _stats


def test_installing_after_cuda_has_started_changes_nothing():
    tensor = empty(MIB)
    with pytest.raises(RuntimeError, match="CUDA has started"):
        devheap.torch.install()
    assert torch.cuda.get_allocator_backend() == "native"
    assert (
        torch.cuda.memory_allocated() == tensor.nbytes and torch.cuda.memory_snapshot()
    )


def test_the_statistics_have_every_key_of_pytorchs():
    def keys(stats):
        return {
            (key, *rest)
            for key, it in stats.items()
            for rest in (keys(it) if isinstance(it, dict) else [()])
        }

    assert (
        keys(torch.cuda.memory_stats_as_nested_dict()) - keys(_stats.nested(0)) == set()
    )


if __name__ == "__main__":
    run(globals())
