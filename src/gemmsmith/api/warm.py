"""`warm`, which compiles ahead the kernels that the calls of a block need at other token counts."""

import contextlib
import numbers
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import chain, product

from gemmsmith import backends
from gemmsmith.api.explain import target_gpu
from gemmsmith.ir.builder import LARGEST_SIZE
from gemmsmith.planning.gpus import Gpu
from gemmsmith.runtime.warming.recorded import RecordedCall
from gemmsmith.runtime.warming.survey import kernels_for
from gemmsmith.runtime.warming.watching import Watched, watching


def warm(max_tokens: int, *, gpu: str | None = None) -> contextlib.AbstractContextManager[None]:
    """Runs a `with` block, and then compiles and loads every kernel that its products need up to `max_tokens`.

    That includes their gradients, if the block ran a backward pass. A call's tokens are those of all its sequences.
    With `gpu="h100"` or another name, it compiles for that GPU from CPU or meta tensors. If the block raises, nothing
    is compiled. docs/warming.md has the rest.

    >>> from gemmsmith import linear
    >>> with warm(4096):
    ...     y = linear(torch.ones(5, 8), torch.ones(4, 8))
    """
    if not isinstance(max_tokens, numbers.Integral) or isinstance(max_tokens, bool):
        raise TypeError(f"max_tokens must be an integer, not {max_tokens!r}")
    if not 1 <= max_tokens <= LARGEST_SIZE:
        raise ValueError(f"max_tokens must be from 1 to 2^31 - 1, not {max_tokens}")
    return _warming(int(max_tokens), None if gpu is None else target_gpu(gpu))


@contextlib.contextmanager
def _warming(max_tokens: int, gpu: Gpu | None) -> Iterator[None]:
    with watching() as watched:
        yield
    if not watched:
        warnings.warn(
            "warm has nothing to compile, because no product of gemmsmith's ran in its block; "
            "convert the model first, and call it there without a CUDA graph",
            stacklevel=3,
        )
    calls = {call._replace(gpu=gpu): set() for call in list(watched)} if gpu else dict(watched)
    if calls := {call: devices for call, devices in calls.items() if call.gpu.backends}:
        _compile_for(calls, max_tokens)


def _compile_for(calls: Watched, max_tokens: int) -> None:
    from rich.console import Console  # `import gemmsmith` stays light.
    from rich.progress import Progress

    needed: dict[RecordedCall, list[backends.Kernel]] = {}
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        for call in progress.track(calls, description=f"Planning for up to {max_tokens:,} tokens"):
            needed[call] = [*backends.startup_kernels(call.gpu), *kernels_for(call, max_tokens)]
        kernels = dict.fromkeys(chain(*needed.values()))
        task = progress.add_task(f"Compiling {len(kernels)} kernels", total=1)
        backends.compile_kernels(kernels, partial(progress.advance, task))
    for call, devices in calls.items():
        for kernel, device in product(needed[call], [device for device in devices if device.type == "cuda"]):
            kernel.load(device)
