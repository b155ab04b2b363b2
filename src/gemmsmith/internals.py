"""Every private name of PyTorch's that gemmsmith uses, each with its reason.

PyTorch may change any of them in any release, so no other file names one, and tests/test_internals.py checks each.
"""

from typing import Any

import torch

# Launching. A build with no GPU support lacks these, and never calls them.

current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)  # Unlike `torch.cuda.current_device`, it runs no Python.
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # It builds no Stream object.
is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)  # On the current stream.
fp32_precision: Any = torch._C._get_fp32_precision_getter  # The public attribute takes several Python frames.
# What torch.compile's own code allocates with. It skips the dispatcher, and knows only the current GPU.
empty_on_current_gpu: Any = getattr(
    getattr(getattr(torch._C, "_dynamo", None), "guards", None), "_empty_strided_cuda", None
)
scaled_mm: Any = torch._scaled_mm  # The FP8 product that the benchmarks launch as their rival.
