"""Jobs that run under PyTorch's allocator, which records them, or under devheap, which a replay must agree with.

Usage: replay_jobs.py record FOLDER, or replay_jobs.py serve FOLDER
"""

import contextlib
import json
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from cuda_rig import MIB, driver, empty

import devheap.torch


def capture(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def layers(*sizes):
    """Each size in MiB is an activation, which lives until the next is made. Returns the last."""
    tensor = None
    for size in sizes:
        tensor = empty(int(size * MIB))
    return tensor


def job_graph_keeps_its_scratch():
    weights = empty(20 * MIB)
    graph = capture(lambda: layers(120, 1))
    return weights, graph, empty(160 * MIB)


def job_graphs_share_a_pool():
    stream, pool, graphs = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), []
    for batch in 4, 3, 2, 1:
        sizes = [10 * batch, 15 * batch, 5 * batch, batch]
        with torch.cuda.stream(stream):
            layers(*sizes)
        graphs.append(capture(lambda it=sizes: layers(*it), pool=pool, stream=stream))
    return graphs, layers(50, 30)


def job_graphs_have_a_pool_each():
    layers(90, 90)
    return [capture(lambda: layers(30, 40, 2)) for _ in range(3)], empty(30 * MIB)


def job_a_graph_is_destroyed():
    graph = capture(lambda: layers(60, 70, 40))
    layers(100)
    del graph
    torch.cuda.empty_cache()
    return empty(200 * MIB)


def job_a_capture_forks():
    side = torch.cuda.Stream()

    def work():
        main = torch.cuda.current_stream()
        layers(50, 20)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            layers(40, 30)
        main.wait_stream(side)
        return layers(45)

    return capture(work), empty(60 * MIB)


def job_a_capture_begins_with_a_full_cache():
    layers(150)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        result = layers(100, 2)
        graph.capture_end()
    return graph, result


def job_each_request_has_a_stream():
    for _ in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            layers(30, 20, 0.1)


def job_the_cache_is_emptied_between_streams():
    for _ in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            layers(70, 50)
        torch.cuda.empty_cache()


def job_another_stream_delays_frees():
    side = torch.cuda.Stream()
    # With a limit a request waits for the stream, which must then go on.
    has_limit = torch.cuda.get_per_process_memory_fraction() < 1
    with contextlib.nullcontext() if has_limit else driver.stalled(side):
        for _ in range(5):
            empty(50 * MIB).record_stream(side)
    side.synchronize()
    return layers(50, 50)


def job_random():
    rng, live, graphs = random.Random(1), [], []
    streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]

    def size():
        return int(2 ** rng.uniform(8, 24.5))

    for turn in range(600):
        if turn % 150 == 100:
            sizes = [size() / MIB for _ in range(20)]
            graphs.append(capture(lambda it=sizes: layers(*it)))
        elif len(live) > rng.randrange(60):
            live.pop(rng.randrange(len(live)))
        else:
            with torch.cuda.stream(rng.choice(streams)):
                live.append(empty(size()))
    return live, graphs


JOBS = {name[4:]: job for name, job in globals().items() if name.startswith("job_")}


def record(name, folder):
    torch.cuda.memory._record_memory_history(stacks="python")
    kept = JOBS[name]()
    torch.cuda.memory._dump_snapshot(folder / f"{name}.pickle")
    del kept


def serve(name, capacity):
    """The peaks of live and reserved bytes, or None if the job does not fit."""
    devheap.torch.install()
    torch.cuda.set_per_process_memory_fraction(capacity / torch.cuda.mem_get_info()[1])
    try:
        JOBS[name]()
    except RuntimeError as error:
        # A capture that is cut short may fail to end, too.
        if torch.OutOfMemoryError not in (type(error), type(error.__context__)):
            raise
        return None
    assert driver.take_violations() == []
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def in_new_process(function, *arguments):
    """Nothing of an earlier job is left there. CUDA has not started here, so a fork will do."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(function, *arguments).result()


def main(mode, folder):
    """To serve, it reads each job's capacities from `asked.json` and writes what it got to `served.json`."""
    if mode == "record":
        for name in JOBS:
            in_new_process(record, name, folder)
    else:
        asked = json.loads((folder / "asked.json").read_text())
        served = {
            name: [in_new_process(serve, name, capacity) for capacity in capacities]
            for name, capacities in asked.items()
        }
        (folder / "served.json").write_text(json.dumps(served))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
