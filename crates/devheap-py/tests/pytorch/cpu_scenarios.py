"""What test_cpu.py runs, each in a process of its own, because installing cannot be undone."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, Dataset

import devheap
import devheap.torch

MIB = 1 << 20


def install():
    devheap.torch.install(device="cpu")


def live_bytes():
    return devheap.stats()["cpu"]["live_bytes"]


def block(size):
    return torch.empty(size, dtype=torch.uint8)


def assert_served():
    before = live_bytes()
    tensor = block(MIB)
    assert live_bytes() == before + MIB
    del tensor
    assert live_bytes() == before


def tensors_are_served_aligned_and_freed():
    install()
    tensors = [
        block(size).fill_(size % 251) for size in (*range(1, 200), 4097, 3 * MIB + 1)
    ]
    install()
    assert all(tensor.data_ptr() % 64 == 0 for tensor in tensors)
    assert all((tensor == len(tensor) % 251).all() for tensor in tensors)
    del tensors
    assert live_bytes() == 0
    assert_served()

    empty = block(0)
    assert (empty.data_ptr(), live_bytes()) == (0, 0)
    empty.resize_(MIB)
    assert live_bytes() == MIB


def resized_lazily_cloned_and_shared_tensors_keep_their_contents():
    install()
    expected = list(range(100))
    assert torch.arange(100).resize_(MIB)[:100].tolist() == expected
    assert torch.arange(100).share_memory_().tolist() == expected
    original = torch.arange(100)
    clone = original._lazy_clone().add_(1)
    assert original.tolist() == (clone - 1).tolist() == expected
    del original, clone
    assert live_bytes() == 0


def earlier_tensors_go_back_to_their_own_allocator():
    def resident_bytes():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    plain = torch.ones(16 * MIB)
    onednn = plain.to_mkldnn()
    image, kernel = torch.randn(4, 8, 32, 32), torch.randn(8, 8, 3, 3)
    expected = torch.conv2d(image, kernel)
    install()
    assert torch.equal(torch.conv2d(image, kernel), expected)

    live, resident = live_bytes(), resident_bytes()
    del plain, onednn
    assert live_bytes() == live
    # The C library unmaps blocks this large at once.
    assert resident - resident_bytes() > 120 * MIB

    ours = torch.ones(MIB).to_mkldnn()
    assert live_bytes() >= live + 4 * MIB
    del ours
    assert live_bytes() == live


def out_of_memory_is_explained_and_survived():
    install()
    kept = block(MIB).fill_(7)
    with pytest.raises(
        torch.OutOfMemoryError, match="does not fit in a budget"
    ) as caught:
        block(1 << 50)
    assert "MiB live" in str(caught.value)
    assert "DefaultCPUAllocator: can't allocate memory" in str(caught.value)
    with pytest.raises(torch.OutOfMemoryError):
        block((1 << 63) - 1)

    weight = torch.ones(1, requires_grad=True)
    loss = weight.expand(1 << 24, 1 << 24)[0, 0]
    with pytest.raises(torch.OutOfMemoryError, match="devheap"):
        loss.backward()

    assert (kept == 7).all()
    assert_served()


def the_profiler_sees_allocations_and_frees():
    install()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        block(MIB)
    usage = {
        event.key: event.self_cpu_memory_usage for event in profiler.key_averages()
    }
    assert (usage["aten::empty"], usage["[memory]"]) == (MIB, -MIB)


def threads_never_share_bytes():
    def churn(mark):
        held = []
        for turn in range(2000):
            held.append(block(1 + turn * 37 % 5000).fill_(mark))
            if len(held) > 8:
                assert (held.pop(turn % 8) == mark).all()

    install()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert live_bytes() == 0


class Vandal(Dataset):
    """Overwrites and frees what its worker inherited, and writes to what was free at the fork."""

    def __init__(self):
        self.inherited = [block(MIB).fill_(1) for _ in range(4)]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        assert (self.inherited[-1] == 1).all()
        self.inherited.pop().fill_(2)
        assert_served()
        fresh = [block(MIB).fill_(index + 10) for _ in range(4)]
        # Or the queue's thread would share it, and free its block while the next item counts.
        return torch.stack([tensor[0] for tensor in fresh]).share_memory_()


def forked_workers_neither_deadlock_nor_write_to_the_parent():
    def churn():
        while not done.is_set():
            block(1000)

    install()
    dataset, done = Vandal(), threading.Event()
    # So that forks happen while another thread is in the heap.
    thread = threading.Thread(target=churn, daemon=True)
    thread.start()
    loader = DataLoader(
        dataset, None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    for _ in range(10):
        batches = iter(loader)
        fresh = [block(MIB).fill_(3) for _ in range(4)]
        assert [batch.tolist() for batch in batches] == [
            [index + 10] * 4 for index in range(4)
        ]
        assert all((tensor == 3).all() for tensor in fresh)
        assert all((tensor == 1).all() for tensor in dataset.inherited)
        del fresh
    done.set()
    thread.join()


def tensors_may_outlive_the_interpreter():
    install()
    torch.conv2d(torch.randn(4, 8, 32, 32), torch.randn(8, 8, 3, 3))
    sys.left_behind = [block(MIB), torch.ones(MIB).to_mkldnn()]
    sys.left_behind.append(sys.left_behind)
    assert live_bytes() >= 5 * MIB


def installs():
    install()
    assert_served()


def an_unmarked_training_loop_is_planned_and_gives_the_same_losses():
    def train():
        torch.manual_seed(0)
        body, head = torch.nn.Linear(256, 512), torch.nn.Linear(512, 1)
        optimizers = [torch.optim.Adam(part.parameters()) for part in (body, head)]
        for _ in range(20):
            batch = torch.randn(128, 256)
            loss = (head(body(batch).relu()) - batch[:, :1]).square().mean()
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            yield loss.item()

    theirs = list(train())
    devheap.torch.install(device="cpu", learn=True)
    assert list(train()) == theirs
    stats = devheap.stats()["cpu"]
    assert stats["plans"] == 1 and stats["plan_hits"] > stats["plan_misses"], stats


def failures_name_their_cause_and_change_nothing():
    cache = os.environ["TORCH_EXTENSIONS_DIR"]
    for name, value, cause in [
        ("CXX", f"{cache}/no-compiler", r"needs a C\+\+20 compiler.*no-compiler"),
        ("CXX", "c++ --no-such-flag", r"(?s)does not compile.*error.*no-such-flag"),
        (
            "TORCH_EXTENSIONS_DIR",
            f"{__file__}/cache",
            "cannot be cached.*TORCH_EXTENSIONS_DIR",
        ),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(name, value)
            with pytest.raises(RuntimeError, match=cause):
                install()
        tensor = block(MIB)
        assert (devheap.stats(), os.listdir(cache)) == ({}, [])
    del tensor
    installs()


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]]()
