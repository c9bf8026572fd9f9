"""A CUDA heap that learns. The steps are made of copies, which the stand-in really runs."""

import torch
from cuda_rig import MIB, driver, filled, holds, run

import devheap
import devheap.torch


def test_an_unmarked_loop_is_served_from_a_plan_with_no_new_memory():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    def train():
        for byte in range(10):
            copies = [filled(size * MIB, byte).clone() for size in (1, 6, 3)]
            assert all(holds(copy, byte) for copy in copies)
            del copies
            optimizer.step()
        return devheap.stats()["cuda:0"], driver.calls_to("cuMemMap")

    (learnt, maps), (later, later_maps) = train(), train()
    requests = later["allocations"] - learnt["allocations"]
    assert later["plan_hits"] - learnt["plan_hits"] == requests > 0
    assert later_maps == maps > 0


if __name__ == "__main__":
    devheap.torch.install(learn=True)
    run(globals())
