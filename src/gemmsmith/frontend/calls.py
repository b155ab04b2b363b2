"""`call`, the one way from a public function to a launch.

A repeated call is one look-up, by its arguments' spec and signature, and then its executable. Under torch.compile the
program is built while the graph is, and the graph holds only the operator.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling

from gemmsmith import internals
from gemmsmith.frontend import autograd, operator, programs
from gemmsmith.frontend.arguments import TENSOR, Results, Spec, Unflattenable, Unflattener, flatten
from gemmsmith.frontend.closures import Unread
from gemmsmith.frontend.recording import Build, thread
from gemmsmith.frontend.signature import autocast_state, is_direct, settings_in, signature_of
from gemmsmith.frontend.tracer.trace import record
from gemmsmith.internals import is_any_autocast_enabled
from gemmsmith.ir.sizes import Symbolic, evaluate
from gemmsmith.runtime import cache
from gemmsmith.runtime.settings import settings

_BY_NUMBERS = None, None  # The entry of a call whose key must have its numbers' values as well.


def call(build: Build, arguments: Sequence[Any]) -> Any:
    """Runs the program that `build(recording, *arguments)` makes, and returns its result with real tensors."""
    if is_dynamo_compiling():
        return _call_compiled(build, arguments)
    if thread.recording or thread.interceptor or not is_direct():
        return _call_indirectly(build, arguments)
    tensors: list[Any] = []
    numbers: list[Any] = []
    spec = flatten(arguments, tensors, numbers)
    if (signature := signature_of(tensors)) is None:
        return _call_indirectly(build, arguments)
    key = build, spec, signature, is_any_autocast_enabled() and autocast_state()
    entry = cache.entries.get(key)
    if entry is _BY_NUMBERS:
        entry = cache.entries.get((key, repr(numbers)))
    if entry is None:
        return _bind_and_call(build, arguments)
    run, result = entry
    outputs = run(tensors, numbers)
    return outputs[0] if result is TENSOR else _result(result, outputs)


def _result(spec: Spec, outputs: Sequence[Any]) -> Any:
    return outputs[0] if spec == TENSOR else Unflattener(Results(outputs)).item(spec)


def _bind_and_call(build: Build, arguments: Sequence[Any]) -> Any:
    invariant = settings.batch_invariant
    built, spec, tensors, numbers = programs.prepare(build, arguments, invariant)
    if (signature := signature_of(tensors)) is None:  # A tensor that the function has only now been seen to read.
        return _call_indirectly(build, arguments)
    signature = invariant, *signature[1:]
    run = autograd.bind(built.program, tensors, (), settings_in(signature))
    key: Any = build, spec, signature, is_any_autocast_enabled() and autocast_state()
    if built.depends_on_numbers:
        cache.remember(key, _BY_NUMBERS)
        key = key, repr(numbers)
    cache.remember(key, (run, built.result), weight=1 + len(tensors) // 8)
    return _result(built.result, run(tensors, numbers))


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
    return _result(built.result, autograd.run(built.program, tensors, (), numbers))


_call_outside_the_graph = internals.never_compiled(call)


def _call_compiled(build: Build, arguments: Sequence[Any]) -> Any:
    """torch.compile traces this, and so guards on all that it reads.

    The program is built with no sizes. Where a user's function needs one, that comes back as a question, and is
    answered here, from the compiler's own symbols.
    """
    answers: tuple[Any, ...] = ()
    while True:
        tensors: list[Any] = []
        numbers: list[Any] = []
        try:
            spec = flatten(arguments, tensors, numbers)
        except Unflattenable:
            return _call_outside_the_graph(build, arguments)
        descriptions = tuple([programs.describe(tensor) for tensor in tensors])
        outcome, *details = _build_in_the_compiler(build, spec, descriptions, settings.batch_invariant, answers)
        if outcome == "program":
            return _result(details[2], autograd.run_operator(details[0], details[1], tensors, (), numbers))
        if outcome == "error":
            raise (TypeError if details[0] else ValueError)(details[1])
        if outcome == "question":
            answers += (internals.settled(evaluate(details[0], programs.symbol_values(tensors, numbers))),)
        else:
            answers = ()


class _Question(BaseException):
    pass


def _as_tuples(number: Any) -> Any:
    return (number.operation, tuple(map(_as_tuples, number.arguments))) if type(number) is Symbolic else number


def _answering(answers: Sequence[Any]) -> Callable[[Symbolic], Any]:
    known: dict[Symbolic, Any] = {}

    def answer(question: Symbolic) -> Any:
        if question not in known and len(known) == len(answers):
            raise _Question(_as_tuples(question))
        return known[question] if question in known else known.setdefault(question, answers[len(known)])

    return answer


@internals.constant_result
def _build_in_the_compiler(
    build: Build, spec: Spec, descriptions: Any, batch_invariant: bool, answers: tuple[Any, ...]
) -> tuple[Any, ...]:
    key = programs.structure_key(build, spec, descriptions, batch_invariant), repr(answers)
    try:
        built = cache.cached(
            key, lambda: programs.record(build, spec, descriptions, batch_invariant, _answering(answers), None)
        )
    except _Question as question:
        return "question", *question.args
    except Unread:
        return ("unread",)
    except (TypeError, ValueError) as error:
        return "error", isinstance(error, TypeError), str(error)
    return "program", operator.text_of(built.program), built.program.written, built.result
