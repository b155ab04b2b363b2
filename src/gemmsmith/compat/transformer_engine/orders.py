"""Takes a grouped call in any of TransformerEngine's orders of arguments, which its versions have changed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

_OWN = ("workspace_list", "layout", "out_list")
_REST = (
    "layout", "m_splits", "gelu", "grad", "accumulate", "bias", "use_bias", "use_split_accumulator", "D_dtype",
    "single_output",
)  # fmt: skip
_ALIASES = {"A": "A_list", "B": "B_list", "out": "out_list", "workspaces": "workspace_list"}


def _order(args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[str, ...]:
    """Returns the names of `args`, the positional arguments after the operands."""
    if len(args) > 1 and isinstance(args[1], torch.dtype):
        has_workspaces = len(args) > 2 and not isinstance(args[2], str)
        return "out_list", "out_dtype", *(["workspace_list"] if has_workspaces else []), *_REST
    if len(args) > 1 and not isinstance(args[1], str):
        return "out_list", "quantization_params", "out_dtype", *_REST
    if len(args) == 1 and not {"out", "out_list"} & keywords.keys() and _holds_results(args[0]):
        return ("out_list",)
    return _OWN


def _holds_results(given: Any) -> bool:
    """Tells a list of results from a list of workspaces, which are vectors of bytes."""
    return isinstance(given, list | tuple) and any(
        isinstance(item, Tensor) and item.is_floating_point() for item in given
    )


def in_any_order(function: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(function)
    def reordered(*args: Any, **keywords: Any) -> Result:
        names = ("A_list", "B_list", *_order(args[2:], keywords))
        if len(args) > len(names):
            raise TypeError(f"{function.__name__} takes the arguments after {names[-1]} as keywords")
        named = dict(zip(names, args, strict=False))
        for keyword, value in keywords.items():
            if (name := _ALIASES.get(keyword, keyword)) in named:
                raise TypeError(f"{function.__name__} was given {name} twice")
            named[name] = value
        return function(**named)

    return reordered
