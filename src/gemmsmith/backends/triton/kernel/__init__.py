"""Device code. `gemm.py` is the one skeleton, and `C` is always the `KernelConfig` that it is compiled for."""
