"""`call`, the one way from a public function to a launch.

A repeated call is one look-up, by its arguments' spec and signature, and then its executable.
"""

from collections.abc import Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling

from gemmsmith import internals
from gemmsmith.frontend import autograd, operator, programs
from gemmsmith.frontend.arguments import TENSOR, Unflattenable, flatten, result_of
from gemmsmith.frontend.compiling import call_in_graph
from gemmsmith.frontend.recording import Build, thread
from gemmsmith.frontend.signature import ambient_state, is_direct, settings_in, signature_of
from gemmsmith.frontend.tracer.trace import record
from gemmsmith.runtime import cache
from gemmsmith.runtime.settings import settings

_BY_NUMBERS = None, None  # The entry of a call whose key must have its numbers' values as well.


def call(build: Build, arguments: Sequence[Any]) -> Any:
    """Runs the program that `build(recording, *arguments)` makes, and returns its result with real tensors."""
    if is_dynamo_compiling():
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
    return call_with(settings.batch_invariant, build, arguments)


def call_with(batch_invariant: bool, build: Build, arguments: Sequence[Any]) -> Any:
    """As `call`, under a given setting and by whichever route the tensors need."""
    built, _, tensors, numbers = programs.prepare(build, arguments, batch_invariant)
    if thread.interceptor:
        return thread.interceptor(built.program, tensors)
    operator.text_of(built.program)
    return result_of(built.result, autograd.run(built.program, tensors, (), numbers))


_call_outside_the_graph = internals.never_compiled(call)
