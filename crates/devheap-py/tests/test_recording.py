"""`record`, `step` and `stats`."""

import json

import pytest


@pytest.mark.parametrize("name", ["run.csv", "run.csv.gz"])
def test_a_recording_replays(sandbox, name):
    sandbox.check(f"""
        devheap.numpy.install()
        with devheap.record("{name}"):
            for _ in range(3):
                pair = np.empty(MIB, np.uint8), np.empty(3 * MIB, np.uint8)
                del pair
                devheap.mark_step()
        np.empty(9 * MIB, np.uint8)
    """)
    step = ["alloc", "alloc", "free", "free", "step"]
    assert [row["action"] for row in sandbox.rows(name)] == step * 3
    done = sandbox.python(*sandbox.command_line("replay", name, "--json"))
    assert json.loads(done.stdout)["peak_live_bytes"] == 4 << 20


def test_a_heap_that_comes_into_use_later_is_recorded(sandbox):
    sandbox.check("""
        with devheap.record("run.csv"):
            devheap.numpy.install()
            np.empty(4096, np.uint8)
    """)
    assert sandbox.sizes("run.csv") == [4096]


def test_recording_no_heap_warns_and_leaves_an_empty_trace(sandbox):
    sandbox.write("run.csv", "an older trace")
    sandbox.check("""
        import pytest
        with pytest.warns(RuntimeWarning, match="no heap was in use"):
            with devheap.record("run.csv"):
                devheap.mark_step()
    """)
    assert (sandbox.folder / "run.csv").read_text() == "action,id,size,stream\n"


def test_a_file_that_cannot_be_written_is_an_os_error(sandbox):
    sandbox.check("""
        import errno, pytest
        with pytest.raises(FileNotFoundError, match="missing/run.csv"):
            devheap.record("missing/run.csv").__enter__()
        with pytest.raises(IsADirectoryError):
            devheap.record(".").__enter__()
        devheap.numpy.install()
        with pytest.raises(OSError) as caught, devheap.record("/dev/full"):
            total = sum(np.ones(10).sum() for _ in range(5000))
        assert (caught.value.errno, total) == (errno.ENOSPC, 50_000)
    """)


def test_a_second_recording_is_refused_and_an_exception_ends_the_first(sandbox):
    sandbox.write("second.csv", "kept")
    sandbox.check("""
        import pytest
        devheap.numpy.install()
        with pytest.raises(KeyError), devheap.record("run.csv"):
            with pytest.raises(RuntimeError, match="run.csv"):
                devheap.record("second.csv").__enter__()
            np.empty(4096, np.uint8)
            raise KeyError
        with devheap.record("third.csv"):
            np.empty(8192, np.uint8)
    """)
    assert (sandbox.folder / "second.csv").read_text() == "kept"
    assert (sandbox.sizes("run.csv"), sandbox.sizes("third.csv")) == ([4096], [8192])


@pytest.mark.parametrize("name", ["run.csv", "run.csv.gz"])
def test_a_forked_child_leaves_its_parents_trace_alone(sandbox, name):
    sandbox.check(f"""
        devheap.numpy.install()
        with devheap.record("{name}"):
            for _ in range(3000):
                np.empty(1024, np.uint8)
            child = os.fork()
            if child == 0:
                for _ in range(10_000):
                    np.empty(2048, np.uint8)
            else:
                assert os.wait()[1] == 0
                np.empty(4096, np.uint8)
    """)
    assert sandbox.sizes(name) == [1024] * 3000 + [4096]


def test_a_forked_child_can_make_a_recording_of_its_own(sandbox):
    sandbox.check("""
        devheap.numpy.install()
        with devheap.record("run.csv"):
            np.empty(1024, np.uint8)
            if os.fork() == 0:
                with devheap.record("child.csv"):
                    np.empty(2048, np.uint8)
            else:
                assert os.wait()[1] == 0
    """)
    assert (sandbox.sizes("run.csv"), sandbox.sizes("child.csv")) == ([1024], [2048])


def test_stats_list_the_heaps_in_use(sandbox):
    sandbox.check("""
        assert devheap.stats() == {} and devheap.trim() == 0
        devheap.numpy.install()
        np.empty(MIB, np.uint8)
        ((name, stats),) = devheap.stats().items()
        assert (name, stats["allocations"], stats["live_bytes"]) == ("cpu", 1, 0)
        assert stats["peak_reserved_bytes"] >= stats["peak_live_bytes"] == MIB
    """)
