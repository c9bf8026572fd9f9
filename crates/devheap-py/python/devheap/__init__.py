"""devheap for PyTorch and NumPy."""
