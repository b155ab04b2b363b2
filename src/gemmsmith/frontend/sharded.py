"""A product of DTensors, as the same call on each rank's own shards.

Each dimension of a tensor has a *label*: K, or the dimension of the result that it runs along. Each dimension of the
mesh splits one label, or none. A tensor that has the label is sharded along it. One that lacks it is replicated, and
each rank then computes only a part of its gradient. Splitting K leaves a part of the result on each rank.

torch.compile traces all this, so its graph holds only collectives and products of plain tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith import internals
from gemmsmith.formats.table import FORMATS
from gemmsmith.frontend.quantized.readonly import ReadOnly
from gemmsmith.ir.pointwise import ACTIVATIONS, OPERATIONS

Label = Any  # `_K`, None, or a dimension of the result. Those count from its end, so that none is 0.
Labels = dict[str, list[Label]]  # Of each tensor, by its argument's name.

_K = "K"
_ADDENDS = ("c", "bias")


def is_dtensor(item: Any) -> bool:
    """Returns whether `item` is a DTensor, without importing the class, which takes a second."""
    return isinstance(item, Tensor) and type(item).__name__ == "DTensor"  # Dynamo cannot tell by `hasattr`.


def call_sharded(run: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
    """Returns the product as a DTensor. `run` computes it from plain tensors, given by the names of `dense.py`."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    a, b = list(arguments)[:2]
    tensors = {name: arguments[name] for name in (a, b, *_ADDENDS) if name in (a, b) or arguments.get(name) is not None}
    mesh = _checked_mesh(tensors, arguments)
    labels, shape = _labels(tensors, a, b)
    # The weight is asked first, so that it stays where it is and the input moves.
    splits = [_split(tensors[b], labels[b], axis) or _split(tensors[a], labels[a], axis) for axis in range(mesh.ndim)]
    _check_blocks(arguments.get("format"), a, tensors[a].shape[-1], _ranks(mesh, splits, _K))

    # A function may reduce along a split dimension or read other tensors, which only DTensor itself would notice.
    activation = arguments["activation"]
    is_activated_later = callable(activation) or (_K in splits and activation in ACTIVATIONS)
    later = [name for name in _ADDENDS if name in tensors and _K in splits]
    local = {**arguments, "activation": None if is_activated_later else activation}
    for name, tensor in tensors.items():
        local[name] = None if name in later else _own_shard(tensor, labels[name], splits)
    if is_dtensor(arguments.get("scale")):  # A parallel style replicates a layer's buffers.
        local["scale"] = arguments["scale"].full_tensor()

    placements = [Replicate() if it is None else Partial() if it == _K else Shard(len(shape) + it) for it in splits]
    is_even = all([size % _ranks(mesh, splits, at - len(shape)) == 0 for at, size in enumerate(shape)])  # noqa: C419
    result = _spread(run(local), mesh, placements, None if is_even else shape)
    if not (later or is_activated_later):
        return result
    addends = [(tensors[name], arguments["beta"] if name == "c" else None) for name in later]
    return _finished(result, addends, activation if is_activated_later else None)


def _checked_mesh(tensors: dict[str, Any], arguments: dict[str, Any]) -> Any:
    if arguments.get("out") is not None:
        raise ValueError("out cannot be used with DTensors, since the operands decide the placements; leave it out")
    if isinstance(out_dtype := arguments.get("out_dtype"), str):
        raise ValueError(f"out_dtype={out_dtype!r} cannot be used with DTensors; quantise the result's .to_local()")
    sharded = [name for name, item in arguments.items() if is_dtensor(item)]
    first, mesh = sharded[0], arguments[sharded[0]].device_mesh
    for name, tensor in tensors.items():
        if isinstance(internals.local_tensor(tensor) if name in sharded else tensor, ReadOnly):
            raise TypeError(
                f"{name} is quantised, and a product of DTensors takes only plain values; dequantise it, or multiply "
                "each rank's own tensors with gs.distributed"
            )
        if name not in sharded:
            raise TypeError(
                f"{first} is a DTensor, so {name} must be one too, not a {type(tensor).__name__}; "
                "say how it is placed with DTensor.from_local"
            )
        if tensor.device_mesh != mesh:
            raise ValueError(f"{name} and {first} are on different meshes; all must be on one")
    return mesh


def _labels(tensors: dict[str, Any], a: str, b: str) -> tuple[Labels, list[Any]]:
    """Returns the labels and the result's shape. It checks the whole shapes, so that every rank raises or none."""
    left, right, is_linear = tensors[a].ndim, tensors[b].ndim, b == "weight"
    if not left or not right or (is_linear and right > 2):
        raise ValueError(f"{a} has {left} dimensions and {b} has {right}; each needs one, and a weight has at most two")
    m, n = [-1 - (right > 1)] if left > 1 else [], [-1] if right > 1 else []
    end = -len(m + n)
    labels: Labels = {
        a: [*range(end - max(0, left - 2), end), *m, _K],
        b: [*n, _K] if is_linear else [*range(end - max(0, right - 2), end), _K, *n],
    }
    sizes: dict[Label, Any] = {}
    for name in (a, b):
        for label, size in zip(labels[name], tensors[name].shape, strict=True):
            if label not in sizes or (label != _K and sizes[label] == 1):
                sizes[label] = size
    shape = [sizes[at] for at in range(1 - len(sizes), 0)]
    for name, tensor in tensors.items():
        own = labels.get(name, [*range(-tensor.ndim, 0)])
        labels[name] = []
        for label, size in zip(own, tensor.shape, strict=True):
            if label not in sizes or (size != sizes[label] and (label == _K or size != 1)):
                shapes = ", ".join([f"{other} has shape {tuple(item.shape)}" for other, item in tensors.items()])
                raise ValueError(f"{shapes}: the inner sizes must be equal, and the others must broadcast")
            labels[name].append(label if size == sizes[label] else None)
    return labels, shape


def _split(tensor: Any, labels: list[Label], axis: int) -> Label:
    """Returns the label along which one dimension of the mesh shards a tensor. Any other placement is redistributed."""
    from torch.distributed.tensor import Shard

    placement = tensor.placements[axis]
    return labels[placement.dim] if type(placement) is Shard else None


def _ranks(mesh: Any, splits: list[Label], label: Label) -> int:
    return math.prod([mesh.size(axis) for axis, split in enumerate(splits) if split == label])


def _check_blocks(format: str | None, name: str, depth: Any, ranks: int) -> None:
    multiple = FORMATS[format].width_multiple if format in FORMATS else 1
    if multiple > 1 and depth % (multiple * ranks):
        raise ValueError(
            f"{name} has {depth} columns on {ranks} ranks, and activation_format={format!r} needs each rank to have "
            f"an equal multiple of {multiple}; use another format or fewer ranks"
        )


def _own_shard(tensor: Any, labels: list[Label], splits: list[Label]) -> Any:
    from torch.distributed.tensor import Partial, Replicate, Shard

    wanted: list[Any] = []
    gradient: list[Any] = []
    for split in splits:
        is_cut = split is not None and split in labels
        wanted.append(Shard(labels.index(split)) if is_cut else Replicate())
        gradient.append(wanted[-1] if is_cut or split is None else Partial())
    # Left alone, a partial gradient is reduced only after those of the tensor's other uses are added to it.
    if tuple(wanted) != tuple(tensor.placements):
        tensor = tensor.redistribute(placements=wanted)
    return tensor.to_local(grad_placements=gradient)


def _spread(local: Tensor, mesh: Any, placements: list[Any], shape: list[Any] | None) -> Any:
    """Wraps this rank's result as a DTensor. Only uneven shards need `shape`, a constant to the compiler."""
    from torch.distributed.tensor import DTensor

    if not torch.compiler.is_compiling() and local.requires_grad:
        local.register_hook(_refuse_second_derivatives)
    if shape is None:
        return DTensor.from_local(local, mesh, placements, run_check=False)
    sizes = [internals.settled(size) for size in shape]
    strides = tuple([math.prod(sizes[at + 1 :]) for at in range(len(sizes))])
    return DTensor.from_local(
        local.contiguous(), mesh, placements, run_check=False, shape=torch.Size(sizes), stride=strides
    )


def _refuse_second_derivatives(_: Tensor) -> None:
    """The backward passes of `to_local` and `from_local` would give them wrong placements, and so wrong values."""
    if torch.is_grad_enabled():
        raise RuntimeError("a product of DTensors has first derivatives only; for create_graph=True, use PyTorch's")


def _finished(result: Any, addends: Sequence[tuple[Any, Any]], activation: Any) -> Any:
    """Sums the ranks' parts, and then does in PyTorch what the epilogue could not. Each addend has a factor or None."""
    from torch.distributed.tensor import Replicate

    value = result.redistribute(placements=[Replicate() if it.is_partial() else it for it in result.placements])
    if value.is_floating_point():
        value = value.to(torch.promote_types(value.dtype, torch.float32))
    for addend, factor in addends:
        if factor != 0:
            value = value + (addend if factor is None else factor * addend.to(value.dtype))
    if activation is not None:
        value = activation(value) if callable(activation) else OPERATIONS[activation].evaluate(value)
    return value.to(result.dtype)
