"""Compiles the kernels that calls would need at other token counts: for `gs.warm`, or in the background."""
