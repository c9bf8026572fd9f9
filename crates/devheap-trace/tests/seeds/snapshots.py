"""Writes the snapshot seeds, which between them use each layout and action."""

import pickle
from pathlib import Path

MIB = 1 << 20
BASE = 0x7F00_0000_0000
FRAMES = [{"filename": "train.py", "line": 12, "name": "step"}]

Record = dict[str, object]


def segment(device: int, blocks: list[Record]) -> Record:
    return {
        "device": device,
        "address": BASE,
        "total_size": 2 * MIB,
        "stream": 0,
        "blocks": blocks,
    }


def block(offset: int, size: int, state: str) -> Record:
    return {
        "address": BASE + offset,
        "size": size,
        "requested_size": size - 8,
        "state": state,
        "frames": FRAMES,
    }


def entry(action: str, offset: int, size: int, stream: int = 0) -> Record:
    return {
        "action": action,
        "addr": BASE + offset,
        "size": size,
        "stream": stream,
        "frames": FRAMES,
    }


def write(
    name: str, protocol: int, segments: list[Record], traces: list[list[Record]]
) -> None:
    snapshot = {"segments": segments, "device_traces": traces}
    (Path(__file__).parent / "snapshot" / f"{name}.pickle").write_bytes(
        pickle.dumps(snapshot, protocol)
    )


def main() -> None:
    blocks = [block(0, MIB, "active_allocated"), block(MIB, MIB, "inactive")]
    whole: list[Record] = [
        entry("segment_alloc", 0, 2 * MIB),
        entry("alloc", 0, MIB - 8),
        entry("alloc", MIB, 512, stream=7),
        entry("free_requested", MIB, 512, stream=7),
        {
            "action": "oom",
            "size": 1 << 40,
            "stream": 0,
            "device_free": MIB,
            "time_us": 1.5,
            "pool_id": (0, 0),
        },
        entry("free_completed", MIB, 512, stream=7),
        entry("snapshot", 0, 0),
    ]
    write(
        "whole",
        4,
        [segment(0, blocks) | {"is_expandable": False, "frames": None}],
        [whole],
    )

    late = [
        entry("free_requested", 4 * MIB, 1024),
        entry("free_completed", 4 * MIB, 1024),
        entry("segment_unmap", 4 * MIB, 2 * MIB),
        entry("segment_map", 8 * MIB, 2 * MIB),
        entry("segment_free", 8 * MIB, 2 * MIB),
    ]
    write(
        "late",
        5,
        [segment(0, blocks), segment(1, [block(0, 2 * MIB, "active_pending_free")])],
        [[], late],
    )

    pool: Record = {"pool_id": (1, 0)}
    graphs = [
        entry("segment_alloc", 4 * MIB, 4 * MIB, stream=7) | pool,
        entry("alloc", 4 * MIB, MIB, stream=7) | pool,
        entry("alloc", MIB, 512, stream=7),
        entry("oom", 0, 8 * MIB, stream=7),
        entry("free_completed", MIB, 512, stream=7),
        entry("free_completed", 4 * MIB, MIB, stream=7),
        entry("segment_free", 4 * MIB, 4 * MIB, stream=7) | pool,
        entry("alloc", MIB, 512, stream=7),
    ]
    write("graphs", 4, [segment(0, blocks) | {"segment_pool_id": (0, 2)}], [graphs])

    history = [{"addr": BASE, "real_size": 1000, "frames": FRAMES}]
    write(
        "old",
        3,
        [
            segment(
                0, [{"size": 2 * MIB, "state": "active_allocated", "history": history}]
            )
        ],
        [],
    )


if __name__ == "__main__":
    main()
