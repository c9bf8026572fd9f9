"""Captures a graph that allocates on two streams, and replays it after the allocator has moved on."""

from dataclasses import asdict
from typing import Any

import torch
from results import Results, small_integers

REPLAYS = 3
BYSTANDERS = 6
WIDTH = 512


def compute(batch: Any, weights: Any) -> Any:
    return torch.relu(batch @ weights) + batch


def run(quick: bool, _seconds: float) -> dict[str, object]:
    # Each tensor is over a page, so that the heap grows during the capture.
    rows = 1280 if quick else 16384
    host_weights = small_integers(WIDTH, WIDTH)
    weights, batch = host_weights.cuda(), small_integers(rows, WIDTH).cuda()
    main, side = torch.cuda.Stream(), torch.cuda.Stream()

    def work() -> tuple[Any, Any]:
        side.wait_stream(main)
        with torch.cuda.stream(side):
            copied = batch.clone().clone()
        computed = compute(batch, weights)
        main.wait_stream(side)
        return copied, computed

    # cuBLAS cannot start during a capture.
    main.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(main):
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=main):
        copied, computed = work()

    results = Results()
    for replay in range(1, REPLAYS + 1):
        torch.cuda.empty_cache()
        values, other = small_integers(rows, WIDTH), small_integers(rows, WIDTH)
        batch.copy_(values)
        # On the captured streams too, which would be the first to be given the graph's memory.
        bystanders = []
        for stream in [main, side, torch.cuda.current_stream()] * (BYSTANDERS // 3):
            with torch.cuda.stream(stream):
                bystanders.append(other.cuda())
        torch.cuda.synchronize()
        graph.replay()
        results.compare_copy(f"the copy in replay {replay}", copied, values)
        results.compare_computation(
            f"the layer in replay {replay}", computed, compute(values, host_weights)
        )
        for bystander in bystanders:
            results.compare_copy(f"another tensor in replay {replay}", bystander, other)
    return asdict(results)
