"""A call under torch.compile. The program is built while the graph is, and the graph holds only the operator.

Dynamo traces `call_in_graph`, and so guards on all that it reads. Each guard costs every call of the graph, so it reads
little. The program is built with no sizes. Where a user's function needs one, that comes back as a question, and is
answered from the compiler's own symbols.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gemmsmith.frontend.arguments import TENSOR, Spec, Unflattenable, flatten, result_of
from gemmsmith.frontend.autograd import run_operator, run_writing
from gemmsmith.frontend.closures import Unread
from gemmsmith.frontend.operator import text_of
from gemmsmith.frontend.programs import layout_of, record, structure_key, symbol_values
from gemmsmith.frontend.recording import Build
from gemmsmith.frontend.writing import put_targets, writing_of
from gemmsmith.internals import constant_result, settled
from gemmsmith.ir.sizes import Symbolic, evaluate
from gemmsmith.runtime import cache
from gemmsmith.runtime.settings import settings


def call_in_graph(build: Build, arguments: Sequence[Any]) -> Any:
    answers: tuple[Any, ...] = ()
    while True:
        tensors: list[Any] = []
        numbers: list[Any] = []
        spec = flatten(arguments, tensors, numbers)
        layouts = ["strided" if type(one) is Tensor or type(one) is Parameter else layout_of(one) for one in tensors]
        descriptions = tuple([(one.dtype, one.ndim, one.device, layouts[at]) for at, one in enumerate(tensors)])
        outcome, *details = _build_in_the_compiler(build, spec, descriptions, settings.batch_invariant, answers)
        if outcome == "program":
            text, writing, targets, result = details
            if sum([tensors[at] is tensor for at in targets for tensor in tensors]) > len(targets):
                raise Unflattenable("a fused function is given its cache twice, which a graph would hide")
            outputs = (
                run_writing(writing, tensors, (), numbers) if writing else run_operator(text, tensors, (), numbers)
            )
            return outputs[0] if result == TENSOR else result_of(result, outputs)
        if outcome == "error":
            raise (TypeError if details[0] else ValueError)(details[1])
        if outcome == "question":
            answers += (settled(evaluate(details[0], symbol_values(tensors, numbers))),)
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


@constant_result
def _build_in_the_compiler(
    build: Build, spec: Spec, descriptions: Any, batch_invariant: bool, answers: tuple[Any, ...]
) -> tuple[Any, ...]:
    key = structure_key(build, spec, descriptions, batch_invariant), repr(answers)
    try:
        built = cache.cached(key, lambda: record(build, spec, descriptions, batch_invariant, _answering(answers), None))
    except _Question as question:
        return "question", *question.args
    except Unread:
        return ("unread",)
    except (TypeError, ValueError) as error:
        return "error", isinstance(error, TypeError), str(error)
    writing = writing_of(built.program) if built.program.written else ()
    return "program", text_of(built.program), writing, put_targets(built.program), built.result
