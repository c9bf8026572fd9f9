"""What the CUDA scenarios share. They run one after another in a child, since PyTorch is slow to import."""

import gc
import json
import sys
import traceback

import standin
import torch

MIB = 1 << 20
CAPACITY = 256 * MIB

driver = standin.Driver()


def empty(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def pinned(size, byte):
    return torch.full((size,), byte, dtype=torch.uint8).pin_memory()


def filled(size, byte, device="cuda"):
    return torch.full((size,), byte, dtype=torch.uint8).to(device)


def holds(tensor, byte):
    return bool((tensor.cpu() == byte).all())


def overlap(tensor, address, size):
    return (
        tensor.data_ptr() < address + size
        and address < tensor.data_ptr() + tensor.nbytes
    )


def tidy():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def run(scenarios):
    """Writes each scenario's failure, or null, to the file that the command line names."""
    failures = {}
    for name in sys.argv[2:]:
        try:
            scenarios[name]()
            assert driver.take_violations() == []
            failures[name] = None
        except Exception:  # noqa: BLE001
            failures[name] = "\n".join(
                [traceback.format_exc(), *driver.take_violations()]
            )
        if torch.cuda.is_initialized():
            tidy()
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.reset_accumulated_memory_stats()
        with open(sys.argv[1], "w") as file:
            json.dump(failures, file)
