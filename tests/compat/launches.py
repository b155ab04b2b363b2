"""What a repeated call launches on an idle H100, be it a kernel of ours or one of PyTorch's."""

import torch

from gemmsmith import backends
from gemmsmith.runtime import cache

# These make views or allocate.
_FREE = (
    "alias", "as_strided", "detach", "empty", "empty_like", "empty_strided", "flatten", "mT", "narrow", "new_empty",
    "numpy_T", "permute", "reshape", "_reshape_alias", "select", "slice", "split_with_sizes", "t", "transpose",
    "unbind", "unflatten", "_unsafe_view", "view", "expand", "to", "new_ones", "new_zeros", "ones",
)  # fmt: skip


def launches_of(function, monkeypatch):
    """Returns the plans that a second call of `function` runs, and the names of PyTorch's kernels. Needs `idle_gpu`."""
    plans = []
    monkeypatch.setattr(backends, "bind", lambda plan, _: lambda *_: plans.append(plan))
    monkeypatch.setattr(backends, "bind_kernel", None)  # No small kernel may run.
    monkeypatch.setattr(cache, "entries", {})
    monkeypatch.setattr(cache, "_weights", {})
    function()
    plans.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        function()
    names = [event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")]
    assert all(len(plan.launches) == 1 for plan in plans), plans
    return plans, [name for name in names if name not in _FREE]
