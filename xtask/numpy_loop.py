"""Times a loop of large temporaries: `numpy_loop.py numpy|devheap ARRAY_MIB`."""

import json
import statistics
import sys
import time

import numpy as np

import devheap

LEAST_STEPS = 7
LEAST_SECONDS = 0.5


def main(allocator: str, array_mib: str) -> None:
    if allocator == "devheap":
        devheap.numpy.install()
    weights = np.linspace(1.0, 2.0, (int(array_mib) << 20) // 8)
    mean = np.zeros(weights.shape)
    seconds: list[float] = []
    while len(seconds) < LEAST_STEPS or sum(seconds) < LEAST_SECONDS:
        start = time.perf_counter()
        gradient = np.zeros(weights.shape)
        gradient += weights * weights
        mean = 0.9 * mean + 0.1 * gradient
        weights = weights - 1e-6 * mean / (np.abs(gradient) + 1e-8)
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"millis_per_step": 1000 * statistics.median(seconds)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
