"""The NEP 49 handler."""

import contextvars

import numpy as np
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
        for size in [1, 63, 4097, MIB + 1, 5 * MIB + 77, 70 * MIB + 4001]:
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
