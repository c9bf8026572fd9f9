"""A host heap that learns, under NumPy."""

import textwrap

import pytest

RELAX = """
def relax(steps):
    grid = np.linspace(0, 1, MIB // 4)
    for _ in range(steps):
        edges = np.zeros(1000) + grid[:1000]
        grid = np.sqrt(grid * grid + np.tile(grid, 3)[::3]) / (1 + edges.sum())
        devheap.mark_step()
    return grid.tobytes()
def cpu():
    return devheap.stats()["cpu"]
"""


def check(sandbox, source):
    sandbox.check(RELAX + textwrap.dedent(source))


def test_a_repeated_step_is_served_from_a_plan_with_the_same_result(sandbox):
    source = """
        expected = relax(20)
        devheap.numpy.install(learn=True)
        marks, mark = [], devheap.mark_step
        devheap.mark_step = lambda: (mark(), marks.append(cpu()))
        assert relax(20) == expected
        middle, last = marks[9], marks[19]
        assert last["plans"] == 1 and last["planning_micros"] > 0
        requests = last["allocations"] - middle["allocations"]
        assert last["plan_hits"] - middle["plan_hits"] == requests > 0
        assert last["plan_misses"] == middle["plan_misses"]
        assert last["reserved_bytes"] == middle["reserved_bytes"]
    """
    check(sandbox, source)


def test_a_heap_does_not_learn_unasked_and_cannot_start_later(sandbox):
    source = """
        import pytest
        devheap.numpy.install()
        with pytest.raises(RuntimeError, match="already in use, with learn=False"):
            devheap.numpy.install(learn=True)
        relax(10)
        assert cpu()["allocations"] > 0 and cpu()["plans"] == 0
    """
    check(sandbox, source)


def test_a_heap_that_learns_keeps_idle_memory_until_a_trim(sandbox):
    source = """
        devheap.numpy.install(learn=True)
        arrays = [np.empty(128 * MIB, np.uint8) for _ in range(12)]
        del arrays
        assert cpu()["reserved_bytes"] >= 12 * 128 * MIB
        assert devheap.trim() >= 12 * 128 * MIB
    """
    check(sandbox, source)


def test_other_threads_run_during_a_mark(sandbox):
    source = """
        devheap.numpy.install(learn=True)
        # The other thread can then run only when this one lets go of the GIL.
        sys.setswitchinterval(1000)
        gate, ran = threading.Lock(), []
        gate.acquire()
        threading.Thread(target=lambda: ran.append(gate.acquire())).start()
        gate.release()
        while not ran:
            devheap.mark_step()
    """
    check(sandbox, source)


@pytest.mark.parametrize(("options", "plans"), [([], 0), (["--learn"], 1)])
def test_the_launcher_decides_though_the_script_installs_too(sandbox, options, plans):
    script = "devheap.numpy.install()\nrelax(10)\nprint(cpu()['plans'])"
    sandbox.write("job.py", f"import devheap, numpy as np\nMIB = 2**20{RELAX}{script}")
    done = sandbox.python("-m", "devheap", "--install=numpy", *options, "job.py")
    assert done.stdout == f"{plans}\n", done.stderr
