"""Every private name of PyTorch's that gemmsmith uses, each with its reason.

PyTorch may change any of them in any release, so no other file names one, and tests/test_internals.py checks each.
"""

import torch

# Launching. A build with no GPU support lacks these, and never calls them.

current_gpu = getattr(torch._C, "_cuda_getDevice", None)  # Unlike `torch.cuda.current_device`, it runs no Python.
