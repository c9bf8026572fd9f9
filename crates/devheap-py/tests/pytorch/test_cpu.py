"""devheap.torch.install(device="cpu"): the allocator, and how it is compiled and cached."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SCENARIOS = Path(__file__).with_name("cpu_scenarios.py")


def run(scenario, cache, **variables):
    result = subprocess.run(
        [sys.executable, SCENARIOS, scenario],
        env={**os.environ, "TORCH_EXTENSIONS_DIR": str(cache), **variables},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "panicked" not in result.stderr


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("a cache")


@pytest.mark.parametrize(
    "scenario",
    [
        "tensors_are_served_aligned_and_freed",
        "resized_lazily_cloned_and_shared_tensors_keep_their_contents",
        "earlier_tensors_go_back_to_their_own_allocator",
        "out_of_memory_is_explained_and_survived",
        "the_profiler_sees_allocations_and_frees",
        "threads_never_share_bytes",
        "forked_workers_neither_deadlock_nor_write_to_the_parent",
        "tensors_may_outlive_the_interpreter",
        "an_unmarked_training_loop_is_planned_and_gives_the_same_losses",
    ],
)
def test_scenario(scenario, cache):
    run(scenario, cache)


def test_failures_name_their_cause_and_change_nothing(tmp_path):
    run("failures_name_their_cause_and_change_nothing", tmp_path)


def test_ranks_that_race_leave_one_library_that_needs_no_compiler(tmp_path):
    cache, arrivals, compiler = (
        tmp_path / "cache",
        tmp_path / "arrivals",
        tmp_path / "compiler",
    )
    arrivals.mkdir()
    # Each rank's compiler waits for the other's, so both have found the cache empty.
    compiler.write_text(
        f'touch "{arrivals}/$$"\n'
        f'for _ in $(seq 1200); do [ $(ls "{arrivals}" | wc -l) = 2 ] && exec c++ "$@"; sleep .1\n'
        "done; exit 1\n"
    )
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: run("installs", cache, CXX=f"sh {compiler}"), range(2)))

    (folder,) = cache.iterdir()
    assert [file.name for file in folder.iterdir()] == ["cpu_allocator.so"]
    run("installs", cache, CXX=str(tmp_path / "no-compiler"))
