"""The tests on real PyTorch. `cargo xtask test --pytorch` sets them up."""

from importlib.metadata import version

import standin


def pytest_report_header():
    return (
        f"torch {version('torch')}; CUDA is the stand-in {standin.LIBRARY}, not a GPU"
    )
