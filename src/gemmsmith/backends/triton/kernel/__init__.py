"""Device code. `gemm.py` is the one skeleton, and `D` is always the `Design` that it is compiled for."""
