"""`call`, the one way from a public function to a launch.

A repeated call is one look-up, by its arguments' spec and signature, and then its executable.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from gemmsmith import internals
from gemmsmith.frontend import autograd, operator, programs
from gemmsmith.frontend.arguments import TENSOR, Unflattenable, flatten, result_of
from gemmsmith.frontend.compiling import call_in_graph
from gemmsmith.frontend.jagged import call_jagged, is_jagged
from gemmsmith.frontend.recording import Build, thread
from gemmsmith.frontend.sharded import call_sharded, is_dtensor
from gemmsmith.frontend.signature import ambient_state, is_direct, settings_in, signature_of
from gemmsmith.frontend.tracer.trace import record
from gemmsmith.runtime import cache
from gemmsmith.runtime.settings import settings

_BY_NUMBERS = None, None  # The entry of a call whose key must have its numbers' values as well.


def call(build: Build, arguments: Sequence[Any]) -> Any:
    """Runs the program that `build(recording, *arguments)` makes, and returns its result with real tensors."""
    if is_dynamo_compiling():
        if _has_a_subclass(arguments) and (unwrap := _unwrapper(build, arguments)):
            return _call_unwrapped(unwrap, build, arguments)
        try:
            return call_in_graph(build, arguments)
        except Unflattenable:
            return _call_outside_the_graph(build, arguments)
    if thread.recording or thread.interceptor or not is_direct():
        return _call_indirectly(build, arguments)
    tensors: list[Any] = []
    numbers: list[Any] = []
    spec = flatten(arguments, tensors, numbers)
    if (signature := signature_of(tensors)) is None:
        return _call_indirectly(build, arguments)
    key = build, spec, signature, ambient_state()
    entry = cache.entries.get(key)
    if entry is _BY_NUMBERS:
        entry = cache.entries.get((key, repr(numbers)))
    if entry is None:
        return _bind_and_call(build, arguments)
    run, result = entry
    outputs = run(tensors, numbers)
    return outputs[0] if result is TENSOR else result_of(result, outputs)


def _bind_and_call(build: Build, arguments: Sequence[Any]) -> Any:
    invariant = settings.batch_invariant
    built, spec, tensors, numbers = programs.prepare(build, arguments, invariant)
    if (signature := signature_of(tensors)) is None:  # A tensor that the function has only now been seen to read.
        return _call_indirectly(build, arguments)
    signature = invariant, *signature[1:]
    run = autograd.bind(built.program, tensors, (), settings_in(signature))
    key: Any = build, spec, signature, ambient_state()
    if built.depends_on_numbers:
        cache.remember(key, _BY_NUMBERS)
        key = key, repr(numbers)
    cache.remember(key, (run, built.result), weight=1 + len(tensors) // 8)
    return result_of(built.result, run(tensors, numbers))


def _call_indirectly(build: Build, arguments: Sequence[Any]) -> Any:
    if recording := thread.recording:
        return record(recording, build.__name__.strip("_"), lambda recording: recording.run(build, arguments))
    if not thread.interceptor and _has_a_subclass(arguments) and (unwrap := _unwrapper(build, arguments)):
        return _call_unwrapped(unwrap, build, arguments)
    return call_with(settings.batch_invariant, build, arguments)


def row_by_row(*, takes_dtensors: bool) -> Callable[[internals.Function], internals.Function]:
    """Marks a build function that treats each row of its first argument alike, so that this may be jagged.

    One that takes DTensors is a single product, and names its arguments as those of `linear` or `matmul` are named.
    """

    def mark(build: internals.Function) -> internals.Function:
        vars(build).update(names=tuple(inspect.signature(build).parameters)[1:], takes_dtensors=takes_dtensors)
        return build

    return mark


def _has_a_subclass(arguments: Sequence[Any]) -> bool:
    """It reads only what `flatten` does, so that a compiled call of plain tensors guards on little more."""
    for item in arguments:
        if type(item) is not Tensor and type(item) is not Parameter and isinstance(item, Tensor):
            return True
    return False


def _unwrapper(build: Any, arguments: Sequence[Any]) -> Any:
    """Returns what turns this call into one of plain tensors, if anything does. The recording refuses the others."""
    if is_jagged(arguments[0]):
        return call_jagged if hasattr(build, "names") else None
    is_sharded = any([is_dtensor(item) for item in arguments])  # noqa: C419
    return call_sharded if is_sharded and getattr(build, "takes_dtensors", False) else None


def _call_unwrapped(unwrap: Any, build: Any, arguments: Sequence[Any]) -> Any:
    return unwrap(lambda plain: call(build, tuple(plain.values())), dict(zip(build.names, arguments, strict=False)))


def call_with(batch_invariant: bool, build: Build, arguments: Sequence[Any]) -> Any:
    """As `call`, under a given setting and by whichever route the tensors need."""
    built, _, tensors, numbers = programs.prepare(build, arguments, batch_invariant)
    if thread.interceptor:
        return thread.interceptor(built.program, tensors)
    operator.text_of(built.program)
    return result_of(built.result, autograd.run(built.program, tensors, (), numbers))


_call_outside_the_graph = internals.never_compiled(call)
