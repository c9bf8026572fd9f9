"""Makes a large snapshot, or times `pickle.load`: `snapshot_pickle.py write PATH EVENTS | load PATH`."""

import gc
import json
import pickle
import random
import sys
import time
from pathlib import Path

Record = dict[str, object]

SLOTS = 2000
SLOT_BYTES = 2 << 20
BASE = 0x7F00_0000_0000


def write(path: str, events: str) -> None:
    """As in PyTorch's files, frames are shared, and nearly every event has its own list of them."""
    rng = random.Random(1)
    frames = [
        {"name": f"call_{n}", "filename": f"layer_{n % 40}.py", "line": n}
        for n in range(400)
    ]
    stacks = [rng.choices(frames, k=rng.randrange(20, 60)) for _ in range(150)]
    trace: list[Record] = []

    def record(action: str, slot: int, size: int) -> None:
        place = {"addr": BASE + slot * SLOT_BYTES, "size": size, "stream": 0}
        when = 1_700_000_000_000_000 + len(trace)
        trace.append(
            {
                "action": action,
                **place,
                "time_us": when,
                "frames": list(rng.choice(stacks)),
            }
        )

    record("segment_alloc", 0, SLOTS * SLOT_BYTES)
    live: dict[int, int] = {}
    while len(trace) < int(events):
        slot = rng.randrange(SLOTS)
        if slot in live:
            record("free_requested", slot, live[slot])
            record("free_completed", slot, live.pop(slot))
        else:
            live[slot] = rng.randrange(1, SLOT_BYTES)
            record("alloc", slot, live[slot])

    blocks = [
        {"size": SLOT_BYTES, "requested_size": live[slot], "state": "active_allocated"}
        if slot in live
        else {"size": SLOT_BYTES, "state": "inactive"}
        for slot in range(SLOTS)
    ]
    segment = {
        "device": 0,
        "address": BASE,
        "total_size": SLOTS * SLOT_BYTES,
        "blocks": blocks,
    }
    with open(path, "wb") as file:
        pickle.dump({"segments": [segment], "device_traces": [trace]}, file, protocol=4)


def peak_resident_bytes() -> int:
    return (
        int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    )


def load(path: str) -> None:
    gc.disable()
    before = peak_resident_bytes()
    with open(path, "rb") as file:
        start = time.thread_time()
        snapshot = pickle.load(file)
        millis = 1000 * (time.thread_time() - start)
    print(json.dumps({"millis": millis, "peak_bytes": peak_resident_bytes() - before}))
    del snapshot  # Only now, so that freeing it is not timed.


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write(*sys.argv[2:])
    else:
        load(*sys.argv[2:])
