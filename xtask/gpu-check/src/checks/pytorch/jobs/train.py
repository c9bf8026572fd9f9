"""Trains a small transformer with deterministic algorithms."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch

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


def run(quick: bool, _seconds: float) -> dict[str, object]:
    size, nn = SIZES["quick" if quick else "full"], torch.nn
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
