"""Follows the rows of weights between a checkpoint's tensors and a model's parameters.

Transformers renames keys, stacks experts, and joins or splits projections by a table for each family. Its operations
would dequantise codes, so they run here on the numbers of the rows, and the codes are then moved as the numbers were.
"""

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    dot_natural_key,
    rename_source_key,
)

Shapes = Mapping[str, Sequence[int]]
# It gives a key's new name, and the converter with the pattern that matched, if any did.
Rename = Callable[[str], tuple[str, Any, str | None]]


class Run(NamedTuple):
    """Consecutive rows of one matrix of a tensor."""

    key: str
    matrix: int  # 0 for a tensor that is a matrix.
    start: int
    length: int


class Route(NamedTuple):
    """Where the rows of one tensor come from."""

    matrices: list[list[Run]]
    is_stacked: bool
    transpose: Any = None  # Transformers' operation, if it is all that happens to the tensor.

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(run.key for runs in self.matrices for run in runs))

    def shape(self, columns: int) -> tuple[int, ...]:
        return *[len(self.matrices)] * self.is_stacked, sum(run.length for run in self.matrices[0]), columns


def whole(key: str, shape: Sequence[int], transpose: Any = None) -> Route:
    count = shape[0] if len(shape) == 3 else 1
    return Route([[Run(key, index, 0, shape[-2])] for index in range(count)], len(shape) == 3, transpose)


def routes(model: Any, shapes: Shapes, rename: Rename) -> dict[str, Route]:
    """Returns the routes from tensors of these shapes, by new name. It leaves out any that does more than move rows."""
    groups: dict[str, list[tuple[str, Any, str | None]]] = {}
    for key in sorted(shapes, key=dot_natural_key):
        name, converter, pattern = rename(key)
        groups.setdefault(name, []).append((key, converter, pattern))
    found: dict[str, Route] = {}
    for name, members in groups.items():
        key, converter, _ = members[0]
        if converter is None:
            found[name] = whole(key, shapes[key])
        elif len(members) == 1 and _only_transposes(converter):
            found[name] = whole(key, shapes[key], converter.operations[0])
        else:
            found |= _followed(model, name, converter, {key: pattern for key, _, pattern in members}, shapes)
    return found


def forward_rename(model: Any, transforms: Sequence[Any]) -> Rename:
    """Returns what Transformers' loader does to a checkpoint's keys, for a model whose layers are still its own."""
    (renamings, converters), prefix = _by_kind(transforms), model.base_model_prefix
    known = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    by_pattern = _by_pattern(converters)

    def rename(key: str) -> tuple[str, Any, str | None]:
        name, pattern = rename_source_key(key, renamings, converters, prefix, known)
        if name not in known and key in known:
            name, pattern = key, None
        return name, by_pattern.get(pattern), pattern

    return rename


def backward_routes(model: Any, shapes: Shapes, transforms: Sequence[Any]) -> dict[str, Route]:
    """Returns the routes from a model's weights to a checkpoint's keys."""
    renamings, convert = _backward(transforms)
    return {rename_source_key(name, renamings, [])[0]: route for name, route in routes(model, shapes, convert).items()}


def joined_across(first: Iterable[str], second: Iterable[str], transforms: Sequence[Any]) -> set[str]:
    """Returns the weights of both kinds that saving would join into one tensor with a weight of the other kind."""
    _, convert = _backward(transforms)
    ours, theirs = ({key: convert(key)[0] for key in keys} for keys in (first, second))
    shared = set(ours.values()) & set(theirs.values())
    return {key for key, name in (ours | theirs).items() if name in shared}


def _backward(transforms: Sequence[Any]) -> tuple[list[Any], Rename]:
    """Returns the renamings for saving, and what the converters do before them."""
    renamings, converters = _by_kind([transform.reverse_transform() for transform in reversed(transforms)])
    converters = [converter for converter in converters if not _only_transposes(converter)]
    by_pattern = _by_pattern(converters)

    def convert(key: str) -> tuple[str, Any, str | None]:
        name, pattern = rename_source_key(key, [], converters)
        return name, by_pattern.get(pattern), pattern

    return renamings, convert


def per_expert_converters() -> list[Any]:
    """Returns converters that stack experts, which quantisers store one by one in every family."""
    halves = [".experts.*.gate_proj.weight", ".experts.*.up_proj.weight"]
    return [
        WeightConverter(halves, ".experts.gate_up_proj", [MergeModulelist(0), Concatenate(1)]),
        WeightConverter(".experts.*.down_proj.weight", ".experts.down_proj", [MergeModulelist(0)]),
    ]


def _by_kind(transforms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    return [transform for transform in transforms if not isinstance(transform, WeightConverter)], converters


def _by_pattern(converters: Sequence[Any]) -> dict[str | None, Any]:
    """Maps each pattern to the first converter that has it, which is the one that Transformers uses."""
    return {pattern: converter for converter in reversed(converters) for pattern in converter.source_patterns}


def _only_transposes(converter: Any) -> bool:
    return len(converter.operations) == 1 and isinstance(converter.operations[0], Transpose)


def _followed(model: Any, name: str, converter: Any, patterns: Mapping[str, Any], shapes: Shapes) -> dict[str, Route]:
    keys, converter = list(patterns), copy.deepcopy(converter)
    firsts = [0, *accumulate(torch.Size(shapes[key][:-1]).numel() for key in keys)]
    for key, (first, end) in zip(keys, pairwise(firsts), strict=True):
        numbers = torch.arange(first, end, device="cpu").view(*shapes[key][:-1], 1)
        # Two columns, since an operation may squeeze one away, and so that a cut between columns shows.
        converter.add_tensor(name, key, patterns[key], torch.cat([numbers, numbers], -1))
    try:
        results = converter.convert(name, model=model, config=model.config)
    except (AttributeError, IndexError, RuntimeError, ValueError):  # It needed the columns, or a tensor that is absent.
        return {}
    results = {target: value[0] if isinstance(value, list) else value for target, value in results.items()}
    if sum(numbers.numel() for numbers in results.values()) != 2 * firsts[-1] or any(
        numbers.dtype != torch.int64 or numbers.ndim not in (2, 3) or numbers.shape[-1] != 2
        for numbers in results.values()
    ):
        return {}

    def runs(numbers: Tensor) -> Iterator[Run]:
        cuts = [0, *((numbers.diff() != 1).nonzero()[:, 0] + 1).tolist(), len(numbers)]
        for cut, end in pairwise(cuts):
            while cut < end:
                index = bisect_right(firsts, number := int(numbers[cut])) - 1
                matrix, start = divmod(number - firsts[index], height := shapes[keys[index]][-2])
                yield Run(keys[index], matrix, start, length := min(end - cut, height - start))
                cut += length

    return {
        target: Route(
            [list(runs(matrix)) for matrix in numbers[..., 0].reshape(-1, numbers.shape[-2])], numbers.ndim == 3
        )
        for target, numbers in results.items()
    }
