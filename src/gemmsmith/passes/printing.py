"""Prints a lowered program as one straight-line Python function. The text has no size in it, so it serves them all."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.sizes import Symbolic
from gemmsmith.passes.steps import HostScalar, Launch, Step, slots_read

_FRAME = """\
def make(label, gpu, functions, constants):
    [{functions}], [{constants}] = functions, constants
    def run(tensors, numbers, is_labelled=False):
        if gpu is not None and current_gpu() != gpu:
            with torch.cuda.device(gpu):
                return run(tensors, numbers)
        if is_profiling() and not is_labelled:
            with torch.profiler.record_function(label):
                return run(tensors, numbers, True)
        {body}
    return run
"""


class Printed(NamedTuple):
    source: str  # It defines `make`, which takes a function for each step, and the constants.
    constants: list[Any]  # Numbers, and expressions for `evaluated`.


def printed(steps: Sequence[Step], inputs: int, outputs: Sequence[int]) -> Printed:
    reads = [slots_read(step) for step in steps]
    last_read = {slot: index for index, slots in enumerate(reads) for slot in slots if slot >= inputs}
    for slot in outputs:
        last_read.pop(slot, None)
    constants: list[Any] = []

    def scalar(number: Any) -> str:
        if type(number) is HostScalar:
            return f"float(t{number.slot})"
        if type(number) is Symbolic and number.operation == "symbol":
            return f"numbers[{int(number.arguments[0][1:])}]"
        constants.append(number)
        name = f"c{len(constants) - 1}"
        return f"evaluated({name}, numbers)" if type(number) is Symbolic else name

    lines = [f"[{_names('t', range(inputs))}] = tensors"]
    for index, step in enumerate(steps):
        read = _names("t", reads[index])
        if not isinstance(step, Launch):
            lines.append(f"t{step.slot} = f{index}({read})")
        elif isinstance(step.kernel, Gemm) or step.scalars:
            scalars = "".join(f"{scalar(number)}, " for number in step.scalars)
            lines.append(f"f{index}(({read}), ({scalars}))")
        else:
            lines.append(f"f{index}(({read}))")
        # An intermediate is dropped after its last use, so a chain of products holds no more than two.
        dead = [slot for slot in dict.fromkeys(reads[index]) if last_read.get(slot) == index]
        if dead and index < len(steps) - 1:
            lines.append(f"del {_names('t', dead)}")
    source = _FRAME.format(
        functions=_names("f", range(len(steps))),
        constants=_names("c", range(len(constants))),
        body="\n        ".join([*lines, f"return ({_names('t', outputs)})"]),
    )
    return Printed(source, constants)


def _names(letter: str, numbers: Iterable[int]) -> str:
    return "".join([f"{letter}{number}, " for number in numbers])
