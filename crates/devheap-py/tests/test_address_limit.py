"""NumPy under `ulimit -v 4000000`."""

import pytest

LIMIT = """
        import resource
        def limit_addresses():
            resource.setrlimit(resource.RLIMIT_AS, (4_000_000 << 10, resource.RLIM_INFINITY))
        def fits(make, size):
            try:
                make(size)
            except MemoryError:
                return False
            return True
        def empty(size):
            return np.empty(size, np.uint8)
        def largest(make):
            return next(size for size in range(4000 * MIB, 0, -16 * MIB) if fits(make, size))
        def fill(size):
            arrays = []
            while fits(lambda size: arrays.append(empty(size)), size):
                pass
            return arrays
"""


@pytest.fixture
def limited(sandbox):
    # OpenBLAS takes addresses for each core's thread.
    sandbox.env["OPENBLAS_NUM_THREADS"] = "1"
    return lambda source: sandbox.check(LIMIT + source)


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("is_limited_first", [True, False])
def test_a_small_array_leaves_room_for_large_ones(limited, learn, is_limited_first):
    limited(f"""
        if {is_limited_first}:
            limit_addresses()
        devheap.numpy.install(learn={learn})
        limit_addresses()
        small = np.ones(1_000_000)
        for size in [1000 * MIB, 2000 * MIB, 1000 * MIB, 2900 * MIB]:
            large = np.zeros(size, np.uint8)
            large[[0, -1]] = 1
            assert "devheap" in get_handler_name(large)
            del large
        assert small.sum() == 1_000_000
    """)


def test_as_much_fits_as_with_numpy_also_after_frees(limited):
    limited("""
        limit_addresses()
        by_numpy = largest(empty)
        devheap.numpy.install()
        kept = [np.ones(1_000_000)]
        for size in [2000 * MIB, 300 * MIB, 40 * MIB, MIB]:
            arrays = fill(size)
            assert (len(arrays) + 1) * size > 0.97 * by_numpy
            del arrays[1:]
            kept.append(np.ones(1000))
            del arrays
            assert largest(empty) > 0.97 * by_numpy
    """)


def test_freed_arrays_leave_their_addresses_to_the_rest_of_the_program(limited):
    limited("""
        limit_addresses()
        before = largest(bytes)
        devheap.numpy.install()
        for size in [3000 * MIB, 500 * MIB, MIB]:
            arrays = [empty(size) for _ in range(3000 * MIB // size)]
            del arrays
            assert largest(bytes) > 0.97 * before
    """)


def test_a_full_address_space_is_a_memory_error_that_loses_nothing(limited):
    limited("""
        limit_addresses()
        devheap.numpy.install()
        array = np.arange(1_000_000)
        arrays = [fill(size) for size in [64 * MIB, MIB, 4096]]
        assert not fits(lambda size: array.resize(size, refcheck=False), 9_000_000)
        array.resize(500_000, refcheck=False)
        del arrays
        assert (array + array).sum() == 499_999 * 500_000
    """)


def test_a_refused_tensor_is_told_of_the_limit(limited):
    limited("""
        import ctypes
        limit_addresses()
        signature = ctypes.CFUNCTYPE(
            ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t
        )
        alloc = signature(devheap._native.torch_cpu_hooks(False)[0])
        why = ctypes.create_string_buffer(4096)
        assert alloc(5000 * MIB, why, len(why)) is None
        assert b"limited to 3.8 GiB (ulimit -v)" in why.value, why.value
    """)
