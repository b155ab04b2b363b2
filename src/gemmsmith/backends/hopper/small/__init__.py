"""The kernels that are no product: those of `ir/kernels.py`, and the copies of operands."""
