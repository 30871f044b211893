"""Every op in plain PyTorch: the CPU path, and the oracle of the kernels' tests."""
