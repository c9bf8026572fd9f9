"""`devheap replay` of a job's snapshot gives the verdict and the figures that the job gets on the plug-in."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import standin

JOBS = Path(__file__).with_name("replay_jobs.py")
NAMES = re.findall(r"^def job_(\w+)", JOBS.read_text(), re.MULTILINE)
DEVICE = 1 << 30
PAGE = 2 << 20


def run_jobs(mode, folder):
    subprocess.run(
        [sys.executable, JOBS, mode, folder],
        env=standin.environment(capacity=DEVICE),
        timeout=600,
        check=True,
    )


def replay(snapshot):
    command = "import sys, devheap._command as it; sys.exit(it.main())"
    options = ["replay", snapshot, "--json", "--min-capacity", f"--capacity={DEVICE}"]
    return json.loads(
        subprocess.check_output([sys.executable, "-c", command, *options])
    )


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each job, its replay, and its peaks on the plug-in: on the device, in the least that fits, and in less."""
    folder = tmp_path_factory.mktemp("replay")
    run_jobs("record", folder)
    replays = {name: replay(folder / f"{name}.pickle") for name in NAMES}
    asked = {
        name: [DEVICE, it["min_capacity_bytes"], it["min_capacity_bytes"] - PAGE]
        for name, it in replays.items()
    }
    (folder / "asked.json").write_text(json.dumps(asked))
    run_jobs("serve", folder)
    served = json.loads((folder / "served.json").read_text())
    return {name: (replays[name], *served[name]) for name in NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_the_peaks_are_the_plug_ins(outcomes, name):
    report, peaks, _, _ = outcomes[name]
    assert [report["peak_live_bytes"], report["peak_reserved_bytes"]] == peaks
    assert (report["hazards"], report["min_capacity_hazards"]) == (0, 0)


@pytest.mark.parametrize("name", NAMES)
def test_the_smallest_capacity_is_the_plug_ins(outcomes, name):
    _, _, in_smallest, in_less = outcomes[name]
    assert in_smallest is not None
    assert in_less is None
