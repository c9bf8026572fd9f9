"""Trains a small transformer under one allocator, and writes what happened as JSON.

Usage: train.py default|expandable|devheap ORDINAL quick|full OUTPUT.json
"""

import ctypes
import importlib
import json
import os
import signal
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PR_SET_PDEATHSIG = 1
WARM_UP_CYCLES = 2


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    vocabulary: int
    batch: int
    # One cycle of steps. Lengths vary, as in real batches, so that blocks are split and merged.
    lengths: tuple[int, ...]
    timed_cycles: int


SIZES = {
    "quick": Size(
        layers=2, width=128, vocabulary=512, batch=4, lengths=(32, 64), timed_cycles=1
    ),
    "full": Size(
        layers=6,
        width=512,
        vocabulary=8192,
        batch=16,
        lengths=(256, 512, 128, 384),
        timed_cycles=15,
    ),
}


def train(torch: Any, size: Size) -> dict[str, object]:
    nn = torch.nn
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    # Filling new tensors would hide a dependence on what their memory held before.
    torch.utils.deterministic.fill_uninitialized_memory = False
    free_at_start = torch.cuda.mem_get_info()[0]

    embed, head = (
        nn.Embedding(size.vocabulary, size.width),
        nn.Linear(size.width, size.vocabulary),
    )
    layers = [
        nn.TransformerEncoderLayer(
            size.width, size.width // 64, 4 * size.width, batch_first=True
        )
        for _ in range(size.layers)
    ]
    optimizer = torch.optim.AdamW(
        nn.ModuleList([embed, *layers, head]).cuda().parameters(), lr=3e-4
    )
    batches = [
        torch.randint(size.vocabulary, (size.batch, n + 1)).pin_memory()
        for n in size.lengths
    ]

    def step(batch: Any) -> Any:
        tokens = batch.cuda(non_blocking=True)
        hidden = embed(tokens[:, :-1])
        mask = nn.Transformer.generate_square_subsequent_mask(
            hidden.shape[1], device=hidden.device
        )
        for layer in layers:
            hidden = layer(hidden, mask, is_causal=True)
        loss = nn.functional.cross_entropy(
            head(hidden).flatten(0, 1), tokens[:, 1:].flatten()
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    loss_bits, step_seconds = [], []
    for _ in range(WARM_UP_CYCLES + size.timed_cycles):
        start = time.perf_counter()
        losses = [step(batch) for batch in batches]
        torch.cuda.synchronize()
        step_seconds.append((time.perf_counter() - start) / len(batches))
        loss_bits += [
            loss.cpu().view(torch.int32).item() & 0xFFFF_FFFF for loss in losses
        ]
    return {
        "torch_version": torch.__version__,
        "loss_bits": loss_bits,
        "step_seconds": statistics.median(step_seconds[WARM_UP_CYCLES:]),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "driver_bytes": max(free_at_start - torch.cuda.mem_get_info()[0], 0),
    }


def run(allocator: str, ordinal: int, size: Size) -> dict[str, object]:
    for name in [
        "PYTORCH_ALLOC_CONF",
        "PYTORCH_CUDA_ALLOC_CONF",
        "PYTORCH_NO_CUDA_MEMORY_CACHING",
    ]:
        os.environ.pop(name, None)
    if allocator == "expandable":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        return {"unavailable": f"{sys.executable} cannot import torch: {error}"}
    if allocator == "devheap":
        importlib.import_module("devheap.torch").install()
    if torch.version.cuda is None or not torch.cuda.is_available():
        return {"unavailable": f"torch {torch.__version__} cannot use CUDA here"}

    torch.cuda.set_device(ordinal)
    figures = train(torch, size)
    if allocator == "expandable" and not any(
        s["is_expandable"] for s in torch.cuda.memory_snapshot()
    ):
        sys.exit("PyTorch did not turn on its expandable mode")
    return {"trained": figures}


if __name__ == "__main__":
    # A check that is stopped at its time limit must not leave this process on the device.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    allocator, ordinal, size, output = sys.argv[1:]
    Path(output).write_text(json.dumps(run(allocator, int(ordinal), SIZES[size])))
