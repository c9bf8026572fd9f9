"""A recording whose process is killed."""

import json
import signal

import pytest


@pytest.mark.parametrize(("name", "warnings"), [("run.csv", 0), ("run.csv.gz", 1)])
def test_it_replays_up_to_its_last_whole_batch(sandbox, name, warnings):
    program = f"""
        import os, signal
        import numpy as np
        import devheap
        devheap.numpy.install()
        with devheap.record("{name}"):
            for _ in range(5000):
                np.empty(4096, np.uint8)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    sandbox.write("killed.py", program)
    assert sandbox.python("killed.py").returncode == -signal.SIGKILL
    done = sandbox.python(*sandbox.command_line("replay", name, "--json"))
    report = json.loads(done.stdout)
    assert (report["ops"], report["peak_live_bytes"]) == (2 * 4096, 4096)
    assert len(report["warnings"]) == warnings
