"""`compile`, which is `torch.compile` with gemmsmith's back end."""

from typing import Any

import torch


def compile(model: Any = None, **options: Any) -> Any:
    """Does what `torch.compile` does, with its modes and flags, and runs the products on gemmsmith's kernels.

    Each product takes in the work around it, such as a bias, a gate, a norm or RoPE. Inductor compiles all the rest,
    and any product that PyTorch would run faster. `explain` says which. docs/compile.md has the rest.

    >>> model = compile(torch.nn.Linear(8, 8), dynamic=True)
    """
    if "backend" in options:
        raise TypeError("compile takes no backend, since it is torch.compile with backend='gemmsmith'")
    from gemmsmith.frontend.inductor.backend import BACKEND  # It loads Dynamo and Inductor.

    return torch.compile(model, backend=BACKEND, **options)
