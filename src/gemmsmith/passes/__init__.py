"""Pure functions of a program: its gradients, its views moved aside, and its kernels."""
