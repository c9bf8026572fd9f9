"""Forks, spawned workers and exit."""

import pytest


def test_parent_and_child_do_not_see_each_others_writes(sandbox):
    sandbox.check("""
        devheap.numpy.install()
        inherited = np.full(4 * MIB, 1, np.uint8)
        np.ones(8 * MIB, np.uint8)
        read, write = os.pipe()
        if os.fork() == 0:
            os.read(read, 1)
            assert (inherited == 1).all()
            inherited[:] = 3
            fresh = np.full(8 * MIB, 3, np.uint8)
            assert "devheap" in get_handler_name(fresh)
            del inherited, fresh
            assert not np.zeros(80 * MIB, np.uint8).any()
            devheap.trim()
            sys.exit(7)
        inherited[:] = 2
        fresh = np.full(8 * MIB, 2, np.uint8)
        os.write(write, b".")
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        assert (inherited == 2).all() and (fresh == 2).all()
    """)


def test_forking_while_other_threads_are_in_the_heap_never_hangs(sandbox):
    sandbox.check("""
        import signal, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        sys.setswitchinterval(1e-4)
        done = threading.Event()
        def churn():
            devheap.numpy.install()
            while not done.is_set():
                # NumPy calls calloc, and realloc as it parses, without the GIL.
                np.zeros(100_000)
                np.fromstring("1 " * 9000, sep=" ")
        def tidy():
            while not done.is_set():
                devheap.trim(), devheap.stats(), devheap.mark_step()
        devheap.numpy.install()
        threads = [threading.Thread(target=job, daemon=True) for job in (churn, churn, tidy)]
        with devheap.record("run.csv"):
            for thread in threads:
                thread.start()
            for _ in range(100):
                if os.fork() == 0:
                    signal.alarm(30)
                    total = sum(np.ones(100).sum() for _ in range(1500))
                    devheap.trim(), devheap.stats(), devheap.mark_step()
                    os._exit(0 if total == 150_000 else 1)
                assert os.wait()[1] == 0
        done.set()
        for thread in threads:
            thread.join()
    """)
    assert sandbox.python(*sandbox.command_line("replay", "run.csv")).returncode == 0


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_workers_use_the_heap(sandbox, method):
    sandbox.check(f"""
        import multiprocessing
        devheap.numpy.install()
        def work(array):
            doubled = array * 2
            return get_handler_name(doubled), doubled
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                results = pool.map(work, [np.full(50_000, n) for n in range(6)])
            for n, (handler, doubled) in enumerate(results):
                assert "devheap" in handler and (doubled == 2 * n).all()
    """)


def test_the_interpreter_exits_with_live_arrays_and_busy_threads(sandbox):
    sandbox.check("""
        import atexit
        devheap.numpy.install()
        cycle = [np.ones(MIB)]
        cycle.append(cycle)
        atexit.register(np.ones, MIB)
        started = threading.Event()
        def churn():
            devheap.numpy.install()
            while True:
                np.zeros(100_000)
                started.set()
        threading.Thread(target=churn, daemon=True).start()
        started.wait()
    """)
