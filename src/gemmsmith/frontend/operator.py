"""`gemmsmith::run`, the operator through which compilers, exports and dispatch modes see every call.

It carries the program's text, so a graph that holds it means the same in any process. `gemmsmith::run_into` is its
form for a program that writes into `out`.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from gemmsmith import internals
from gemmsmith.formats import packing
from gemmsmith.frontend.autograd import run_recording, run_transformed, training_of
from gemmsmith.frontend.signature import is_direct, settings_in, signature_of
from gemmsmith.internals import has_function_mode
from gemmsmith.ir import text
from gemmsmith.ir.program import Program
from gemmsmith.ir.sizes import Values, substitute
from gemmsmith.passes.layouts import promised_strides, scales_format
from gemmsmith.runtime import cache
from gemmsmith.runtime.executable import device_of, executable

library = torch.library.Library("gemmsmith", "FRAGMENT")
_REST = "Tensor[] tensors, SymInt[] sizes, float[] numbers"
# Any strides will do, but Inductor must not choose others than the eager call had, and so another plan.
library.define(
    f"run(str program, {_REST}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
)
library.define(
    f"run_into(str program, Tensor(a!)[] outs, {_REST}) -> ()",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def program_of(source: str) -> Program:
    return cache.cached((Program, source), lambda: text.parse(source))


def text_of(program: Program) -> str:
    """Returns a program's text, and caches the program under it, so that errors can name the user's lines."""
    _teach_flop_counters()
    return cache.remember((Program, program.text), program).text


def _run(source: str, tensors: list[Tensor], sizes: list[int], numbers: list[Any]) -> Any:
    if not (signature := signature_of(tensors)):
        kinds = sorted({type(one).__name__ if one.layout == torch.strided else str(one.layout) for one in tensors})
        raise TypeError(f"gemmsmith's kernels take dense tensors with memory of their own, and were given {kinds}")
    key = source, signature, *sizes
    if (bound := cache.entries.get(key)) is None:
        bound = cache.remember(key, executable(program_of(source), tensors, sizes, settings_in(signature), True))
    return bound(tensors, numbers)


def _run_at_once(*arguments: Any, **named: Any) -> Any:
    """Runs a bound program past the dispatcher, which would add half to each product's time in a compiled graph."""
    if not (named or is_grad_enabled() or has_function_mode()) and is_direct():
        source, tensors, sizes, numbers = arguments
        if bound := cache.entries.get((source, signature_of(tensors), *sizes)):
            return [*bound(tensors, numbers)]
    return _dispatch(*arguments, **named)


def _run_with_autograd(source: str, tensors: list[Tensor], sizes: list[Any], numbers: list[Any]) -> Any:
    _teach_flop_counters()
    if internals.is_transforming():
        return list(run_transformed(program_of(source), tensors, sizes, numbers))
    if training := training_of(program_of(source), tensors):
        text_of(training.forward)
        return list(run_recording(training, tensors, sizes, numbers))
    with internals.below_autograd():
        return torch.ops.gemmsmith.run.default(source, tensors, sizes, numbers)


def _with_outs(source: str, outs: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    places, read = dict(zip(program_of(source).written, outs, strict=True)), iter(tensors)
    return [places[index] if index in places else next(read) for index in range(len(outs) + len(tensors))]


def _run_into(source: str, outs: list[Tensor], tensors: list[Tensor], sizes: list[int], numbers: list[Any]) -> None:
    _run(source, _with_outs(source, outs, tensors), sizes, numbers)


def _checked_sizes(program: Program, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> Values:
    """Returns the sizes' values. What cannot be checked of symbolic ones now is checked when the program runs."""
    values = program.size_values([tensor.shape for tensor in tensors], sizes)
    program.check(values, internals.is_impossible)
    return values


def _fake_run(source: str, tensors: list[Tensor], sizes: list[Any], numbers: list[Any]) -> list[Tensor]:
    program, device = program_of(source), device_of(tensors)
    values, results = _checked_sizes(program, tensors, sizes), []
    for output in program.outputs:
        shape = substitute(output.shape, values)
        if format := scales_format(output):
            results.append(packing.empty_scales(shape, format, device))
        else:
            strides = promised_strides(output, shape)
            results.append(torch.empty_strided(shape, strides, dtype=output.dtype, device=device))
    return results


def _fake_run_into(
    source: str, outs: list[Tensor], tensors: list[Tensor], sizes: list[Any], numbers: list[Any]
) -> None:
    internals.order_reads_before_writes(torch.ops.gemmsmith.run_into.default)
    _checked_sizes(program_of(source), _with_outs(source, outs, tensors), sizes)


def _run_each(
    info: Any, dimensions: Any, source: str, tensors: list[Tensor], *rest: Any
) -> tuple[list[Tensor], list[int]]:
    """The rule for vmap, which runs the program once for each index."""
    if info.batch_size == 0:
        raise ValueError("vmap over a dimension of size 0 is not supported")
    pairs, results = list(zip(tensors, dimensions[1], strict=True)), []
    for index in range(info.batch_size):
        picked = [tensor if dimension is None else tensor.select(dimension, index) for tensor, dimension in pairs]
        results.append(torch.ops.gemmsmith.run.default(source, picked, *rest))
    return [torch.stack(outputs) for outputs in zip(*results, strict=True)], [0] * len(results[0])


def _run_batched(source: str, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    """The same rule for the older vmap behind `jacobian(vectorize=True)` and `is_grads_batched`."""
    level, batches = internals.unbatched(tensors)
    size = next(len(batch) for batch in batches if batch is not None)
    dimensions = [None if batch is None else 0 for batch in batches]
    plain = [tensor if batch is None else batch for tensor, batch in zip(tensors, batches, strict=True)]
    results, _ = _run_each(SimpleNamespace(batch_size=size), (None, dimensions), source, plain, *rest)
    return [internals.batched(result, 0, level) for result in results]


def _flops(source: str, *arguments: Any, **_: Any) -> Any:
    """Counts the products as PyTorch does, and so not those with ones that only sum a gradient."""
    program, (*outs, tensors, sizes, _) = program_of(source), arguments
    inputs = _with_outs(source, outs[0], tensors) if outs else tensors
    values = program.size_values([tensor.shape for tensor in inputs], sizes)
    total = 0
    for node in program.nodes:
        if node.operation == "product" and node.arguments[0].operation != "ones":
            shape = node.shape[-2:] if len(node.arguments) == 3 else node.shape  # Groups share their rows, or their K.
            total += 2 * math.prod(substitute((*shape, node.arguments[0].shape[-1]), values))
    return total


def _teach_flop_counters() -> None:
    for operator in (torch.ops.gemmsmith.run, torch.ops.gemmsmith.run_into):
        internals.teach_flop_counters(operator, _flops)


_dispatch = internals.replace_entry(torch.ops.gemmsmith.run.default, _run_at_once)  # First, as it changes the hash.
library.impl("run", _run, "CompositeExplicitAutograd")
library.impl("run", _run_with_autograd, "Autograd")
library.impl("run", _run_batched, "Batched")
library.impl("run_into", _run_into, "CompositeExplicitAutograd")
torch.library.register_fake("gemmsmith::run", _fake_run, lib=library)
torch.library.register_fake("gemmsmith::run_into", _fake_run_into, lib=library)
torch.library.register_vmap("gemmsmith::run", _run_each, lib=library)
_teach_flop_counters()
