"""Fine-tunes distilgpt2 for a few steps: an ordinary script, alone or under torchrun.

Usage: cpu_finetune.py FOLDER. Each rank writes what it saw to FOLDER/rankN.json.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, TOKENS = 3, 2, 16
TEXT = """
The keeper of the lock rose before dawn and walked the towpath with a lamp. Two barges were waiting
below the gates, one with gravel and one with apples, and neither captain had slept. She opened the
paddles a little at a time, because water that is hurried breaks things. While the chamber filled
she wrote down each boat, its length and the hour, in a book that her father had begun. Nobody ever
asked to see the book. In the dry summer the canal sank by a foot, and she let the boats through in
pairs to save water, the short ones tucked in behind the long. The captains grumbled, then traded
news, then began to arrive in pairs on purpose. When the rain came back in October she told them
that they could go singly again, but the habit had set, and for years afterwards strangers wondered
why the gravel always travelled with the apples. She never explained. She oiled the gears, painted
the beams white each spring, and kept the key on a nail beside the kitchen door, where anyone who
needed it could find it in the dark.
"""


class Passages(Dataset):
    def __init__(self, rank):
        tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(TEXT).input_ids)
        count = STEPS * BATCH
        self.rows = tokens.unfold(0, TOKENS, TOKENS)[rank * count : (rank + 1) * count]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index].clone()


def heap_stats():
    devheap = sys.modules.get("devheap")
    return devheap and devheap.stats()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rank = int(os.environ.get("RANK", "0"))
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("gloo")
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    losses = []
    for batch in DataLoader(
        Passages(rank), BATCH, num_workers=2, multiprocessing_context="fork"
    ):
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())

    weights = hashlib.sha256()
    for parameter in model.parameters():
        weights.update(parameter.detach().numpy())
    result = {
        "losses": losses,
        "weights": weights.hexdigest(),
        "parameter_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "stats": heap_stats(),
    }
    Path(sys.argv[1], f"rank{rank}.json").write_text(json.dumps(result))
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
