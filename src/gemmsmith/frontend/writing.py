"""How the operators run a program that stores into its arguments.

Neither operator both writes and returns results. So a program with a "put" and any other output first computes them
all, and then has a call for each put. One call for all would be wrong where caches are views of one buffer: Inductor
then copies all but the first, and under dynamic shapes it loses their offsets.
"""

from dataclasses import replace

from gemmsmith.ir.program import WRITES, Node, Program, unfusable, viewed
from gemmsmith.ir.sizes import symbols_in

# These are plain tuples, which torch.compile takes as constants. Their indices count the inputs, and then the results.
# A call of `run_into`: its text, what it writes, what it reads, and the tensor and dimension of each of its sizes.
Store = tuple[str, tuple[int, ...], tuple[int, ...], tuple[tuple[int, int], ...]]
# The text that computes the results or "", the stores, the outputs, and the error if a gradient is wanted.
Writing = tuple[str, tuple[Store, ...], tuple[int, ...], str]


def why_no_gradient(program: Program) -> str:
    for node in program.outputs:
        if node.operation == "put":
            reason = "a store cannot be differentiated or transformed; call the function under torch.no_grad()"
            return str(unfusable(node.origin, reason))
    return "out cannot be differentiated or transformed; leave it out, or call under torch.no_grad()"


def put_targets(program: Program) -> tuple[int, ...]:
    """Returns the index of each input that has a "put"."""
    return tuple(program.inputs.index(viewed(node.arguments[1])) for node in program.outputs if node.operation == "put")


def writing_of(program: Program) -> Writing:
    count, written = len(program.inputs), program.written
    read = tuple(index for index in range(count) if index not in written)
    if len(program.outputs) == 1 or not put_targets(program):
        return "", ((program.text, written, read, ()),), written, why_no_gradient(program)
    results, stores, outputs, targets = [], [], [], iter(written)
    for place, node in enumerate(program.outputs, count):
        is_write = node.operation in WRITES
        results.append(node.arguments[0] if is_write else node)
        outputs.append(next(targets) if is_write else place)
        if is_write:
            stores.append(_store_of(program, node, outputs[-1], (*read, place)))
    return replace(program, outputs=tuple(results)).text, tuple(stores), tuple(outputs), why_no_gradient(program)


def _store_of(program: Program, write: Node, target: int, read: tuple[int, ...]) -> Store:
    """Returns the call for one write. It takes the values as its last input, and only the sizes of other targets."""
    value, *others = write.arguments
    given = Node("input", (), value.shape, value.dtype, "values", value.position)
    inputs = *(node for index, node in enumerate(program.inputs) if index == target or index in read), given
    sizes: dict[str, tuple[int, int]] = {
        name: (index, dimension)
        for index in program.written
        for dimension, size in enumerate(program.inputs[index].shape)
        for name in symbols_in(size)
    }
    outputs = (replace(write, arguments=(given, *others)),)
    storing = replace(program, inputs=inputs, outputs=outputs, checks=(), sizes=(*program.sizes, *sizes), must_fuse=0)
    return storing.text, (target,), read, tuple(sizes.values())
