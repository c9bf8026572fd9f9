"""The NEP 49 handler."""

import contextvars
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devheap


def test_arrays_come_from_the_heap_and_go_back(sandbox):
    sandbox.check("""
        devheap.numpy.install()
        devheap.numpy.install()
        before = devheap.stats()["cpu"]
        array = np.empty(5 * MIB, np.uint8)
        assert "devheap" in get_handler_name(array)
        assert array.ctypes.data % 64 == 0
        assert devheap.stats()["cpu"]["live_bytes"] == before["live_bytes"] + 5 * MIB
        del array
        after = devheap.stats()["cpu"]
        assert after["live_bytes"] == before["live_bytes"]
        assert after["frees"] == before["frees"] + 1
    """)


def test_large_arrays_of_a_round_size_do_not_share_cache_sets(sandbox):
    sandbox.check("""
        devheap.numpy.install()
        arrays = [np.empty(64 * MIB, np.uint8) for _ in range(8)]
        assert len({array.ctypes.data % MIB for array in arrays}) == 8
    """)


def test_an_array_made_earlier_keeps_its_allocator(sandbox):
    sandbox.check("""
        early = np.arange(1000)
        devheap.numpy.install()
        early.resize(100_000, refcheck=False)
        assert early[999] == 999 and get_handler_name(early) == "default_allocator"
        live = devheap.stats()["cpu"]["live_bytes"]
        del early
        assert devheap.stats()["cpu"]["live_bytes"] == live < 100_000
    """)


def test_zeros_are_zero_in_reused_memory_and_spare_their_neighbours(sandbox):
    sandbox.check("""
        devheap.numpy.install()
        for size in [1, 63, 4097, 200_001, MIB + 1, 5 * MIB + 77, 70 * MIB + 4001]:
            left, dirty, right = (np.full(size, 255, np.uint8) for _ in range(3))
            address = dirty.ctypes.data
            del dirty
            zeros = np.zeros(size, np.uint8)
            assert size < MIB or zeros.ctypes.data == address
            assert not zeros.any()
            assert left.min() == right.min() == 255
            del left, zeros, right
    """)


def test_large_zeros_take_no_memory_until_they_are_written(sandbox):
    sandbox.check("""
        devheap.numpy.install()
        before = resident()
        zeros = np.zeros(1024 * MIB, np.uint8)
        zeros[12345] = 1
        assert resident() - before < 32 * MIB
    """)


@pytest.mark.parametrize("size", [1 << 18, 1 << 20, (3 << 20) + 77, 5 << 20, 40 << 20])
def test_many_untouched_zeros_take_no_memory(sandbox, size):
    sandbox.check(f"""
        devheap.numpy.install()
        for _ in ["new memory", "reused memory"]:
            before = resident()
            arrays = [np.zeros({size}, np.uint8) for _ in range(1500 * MIB // {size})]
            assert resident() - before < 16 * MIB
            del arrays
    """)


def test_zeros_are_zero_where_only_some_pages_were_written(sandbox):
    sandbox.check("""
        devheap.numpy.install()
        random = np.random.default_rng(1)
        for size in [200_001, MIB, 5 * MIB + 77, 33 * MIB + 5]:
            for writes in [1, 2, 30, 1000]:
                places = np.append(random.integers(0, size, writes), [0, -1][:writes - 1])
                array = np.zeros(size, np.uint8)
                array[places.astype(int)] = 1
                del array
                assert not np.zeros(size, np.uint8).any()
    """)


def test_a_write_to_small_zeros_commits_one_small_page(sandbox):
    sandbox.check("""
        def cost():
            before = resident()
            arrays = [np.zeros(MIB, np.uint8) for _ in range(500)]
            for array in arrays:
                array[MIB // 2] = 1
            return resident() - before
        by_numpy = cost()
        devheap.numpy.install()
        assert cost() < by_numpy + 8 * MIB
    """)


def test_resizing_a_large_array_keeps_its_bytes_and_commits_no_more(sandbox):
    sandbox.check("""
        def peak():
            with open("/proc/self/status") as file:
                return int(file.read().split("VmHWM:")[1].split()[0]) << 10
        devheap.numpy.install()
        array = np.zeros(600 * MIB + 5, np.uint8)
        array[: 200 * MIB] = 3
        array[[400 * MIB + 1, -1]] = 7
        before = peak()
        array.resize(601 * MIB, refcheck=False)
        assert peak() - before < 32 * MIB
        assert array[400 * MIB + 1] == array[600 * MIB + 4] == 7
        assert array[: 200 * MIB].min() == 3 and np.count_nonzero(array) == 200 * MIB + 2
    """)


HUGE_PAGES = """
        from numpy._core.multiarray import _get_madvise_hugepage, _set_madvise_hugepage
        def asks_for_huge_pages(array):
            address = array.ctypes.data + array.nbytes // 2
            with open("/proc/self/smaps") as file:
                for first, *rest in map(str.split, file):
                    if not first.endswith(":"):
                        start, end = (int(bound, 16) for bound in first.split("-"))
                    elif first == "VmFlags:" and start <= address < end:
                        return "hg" in rest
"""
needs_huge_pages = pytest.mark.skipif(
    not os.path.exists("/sys/kernel/mm/transparent_hugepage"),
    reason="the kernel has none",
)


@needs_huge_pages
@pytest.mark.parametrize("switch", [0, 1])
def test_huge_pages_are_asked_for_as_by_numpy(sandbox, switch):
    sandbox.env["NUMPY_MADVISE_HUGEPAGE"] = str(switch)
    sandbox.check(f"""{HUGE_PAGES}
        sizes = [1000, MIB, 4 * MIB - 1, 4 * MIB, 64 * MIB]
        def make_all():
            return [make(size, np.uint8) for size in sizes for make in [np.empty, np.zeros]]
        by_numpy = make_all()
        devheap.numpy.install()
        for arrays in [by_numpy, make_all()]:
            assert list(map(asks_for_huge_pages, arrays)) == [False] * 6 + [{switch} == 1] * 4
    """)


@needs_huge_pages
def test_the_huge_page_switch_works_at_any_time_and_in_reused_memory(sandbox):
    sandbox.check(f"""{HUGE_PAGES}
        devheap.numpy.install()
        for is_on in [True, False, True, False]:
            _set_madvise_hugepage(is_on)
            array = np.empty(16 * MIB, np.uint8)
            assert asks_for_huge_pages(array) == is_on
            array.resize(40 * MIB, refcheck=False)
            assert asks_for_huge_pages(array) == _get_madvise_hugepage() == is_on
            del array
    """)


def test_other_threads_run_while_zeros_are_made(sandbox):
    sandbox.check("""
        devheap.numpy.install()
        # A thread now gets the GIL only when another lets go of it.
        sys.setswitchinterval(1000)
        gate, ran = threading.Lock(), []
        gate.acquire()
        threading.Thread(target=lambda: ran.append(gate.acquire())).start()
        gate.release()
        for _ in range(100_000):
            np.zeros(MIB, np.uint8)
            if ran:
                break
        assert ran
    """)


def test_the_program_ends_while_daemon_threads_make_zeros(sandbox):
    sandbox.check("""
        started = threading.Semaphore(0)
        def work():
            devheap.numpy.install()
            started.release()
            while True:
                np.zeros(8 * MIB, np.uint8)
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
            started.acquire()
    """)


def test_tracemalloc_sees_arrays(sandbox):
    sandbox.check("""
        import tracemalloc
        devheap.numpy.install()
        tracemalloc.start()
        arrays = np.zeros(5 * MIB, np.uint8), np.empty(MIB, np.uint8)
        traces = tracemalloc.take_snapshot().traces
        sizes = [it.size for it in traces if it.domain == np.lib.tracemalloc_domain]
        assert sorted(sizes) == [MIB, 5 * MIB]
    """)


def test_overcommitting_is_granted_and_refused_as_by_numpy(sandbox):
    sandbox.check("""
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        def granted(size):
            arrays = []
            try:
                while len(arrays) < 5:
                    arrays.append(np.zeros(size, np.uint8))
                    arrays[-1][-1] = 1
            except MemoryError:
                pass
            return len(arrays)
        by_numpy = granted(size), granted(16 * size)
        devheap.numpy.install()
        assert (granted(size), granted(16 * size)) == by_numpy
    """)


def test_out_of_memory_is_a_memory_error_that_loses_nothing(sandbox):
    sandbox.check("""
        import pytest
        devheap.numpy.install()
        array = np.arange(10, dtype=np.uint8)
        for size in [1 << 46, 1 << 60, (1 << 63) - 1]:
            for make in [np.empty, np.zeros]:
                with pytest.raises(MemoryError):
                    make(size, np.uint8)
            with pytest.raises(MemoryError):
                array.resize(size, refcheck=False)
        assert (array + array).sum() == 90
    """)


def test_a_new_thread_has_numpys_allocator_until_it_installs(sandbox):
    sandbox.check("""
        from concurrent.futures import ThreadPoolExecutor
        devheap.numpy.install()
        if not getattr(sys.flags, "thread_inherit_context", False):
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(get_handler_name).result() == "default_allocator"
        with ThreadPoolExecutor(4, initializer=devheap.numpy.install) as pool:
            arrays = list(pool.map(lambda n: np.full(n * 999, n), range(1, 200)))
        assert all("devheap" in get_handler_name(array) for array in arrays)
        assert all((array == n).all() for n, array in enumerate(arrays, 1))
    """)


def test_trim_gives_idle_memory_to_the_system(sandbox):
    sandbox.check("""
        devheap.numpy.install()
        kept = np.arange(1000)
        np.ones(100 * MIB, np.uint8)
        before = resident()
        assert devheap.trim() >= 96 * MIB
        assert before - resident() >= 90 * MIB
        assert devheap.trim() == 0
        assert kept.sum() == 499_500
    """)


def test_idle_memory_beyond_a_gibibyte_goes_back_by_itself(sandbox):
    sandbox.check("""
        devheap.numpy.install()
        arrays = [np.empty(100 * MIB, np.uint8) for _ in range(30)]
        del arrays
        assert 512 * MIB < devheap.stats()["cpu"]["reserved_bytes"] <= 1024 * MIB
    """)


def test_an_array_that_grows_in_small_steps_is_rarely_copied(sandbox):
    sandbox.check("""
        devheap.numpy.install()
        array = np.arange(1000)
        for length in range(2000, 2_000_000, 1000):
            array.resize(length, refcheck=False)
        assert devheap.stats()["cpu"]["allocations"] < 100
        array.resize(1000, refcheck=False)
        assert devheap.stats()["cpu"]["live_bytes"] == array.nbytes
        assert array.sum() == 499_500
    """)


sizes = st.one_of(st.integers(0, 300), st.integers(0, 3 << 20))
actions = st.sampled_from(["fill", "zeros", "resize", "free", "trim"])


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.tuples(actions, st.integers(0, 5), sizes), max_size=30))
def test_any_sequence_of_calls_keeps_every_arrays_contents(calls):
    def play():
        devheap.numpy.install()
        arrays, expected = {}, {}
        for byte, (action, slot, size) in enumerate(calls, 1):
            if action == "fill":
                arrays[slot] = np.full(size, byte, np.uint8)
                expected[slot] = bytes([byte]) * size
            elif action == "zeros":
                arrays[slot], expected[slot] = np.zeros(size, np.uint8), bytes(size)
            elif action == "resize" and slot in arrays:
                arrays[slot].resize(size, refcheck=False)
                expected[slot] = expected[slot][:size].ljust(size, b"\0")
            elif action == "free" and slot in arrays:
                del arrays[slot]
            elif action == "trim":
                devheap.trim()
            wrong = [n for n, array in arrays.items() if array.tobytes() != expected[n]]
            assert wrong == []

    contextvars.copy_context().run(play)
