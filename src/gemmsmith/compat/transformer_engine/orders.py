"""Takes a call in any of TransformerEngine's orders of arguments, which its versions have changed, or in our own."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from gemmsmith.compat.transformer_engine.enums import is_dtype
from gemmsmith.compat.transformer_engine.quantized import FORMATS

Result = TypeVar("Result")

_DENSE_START = ("out_dtype", "quantization_params", "gelu", "gelu_in")
_DENSE_REST = (
    "accumulate", "layout", "out", "bias", "use_split_accumulator", "grad", "ub", "ub_type", "extra_output",
    "bulk_overlap",
)  # fmt: skip
_OWN = ("workspace_list", "layout", "out_list")
_REST = (
    "layout", "m_splits", "gelu", "grad", "accumulate", "bias", "use_bias", "use_split_accumulator", "D_dtype",
    "single_output",
)  # fmt: skip
_ALIASES = {"A": "A_list", "B": "B_list", "out": "out_list", "workspaces": "workspace_list"}


def _dense_order(args: tuple[Any, ...]) -> tuple[str, ...]:
    """Returns the names of `args`, two or more positional arguments after the operands, in TransformerEngine."""
    if not (isinstance(args[0], Tensor) or is_dtype(args[1])):
        return *_DENSE_START, "alpha", "beta", *_DENSE_REST
    # The first versions have no factors. In their places stand `accumulate` and `layout`.
    later = args[1 + len(_DENSE_START) :]
    lacks_factors = bool(later) and (isinstance(later[0], bool) or (len(later) > 1 and isinstance(later[1], str)))
    return "workspace", *_DENSE_START, *(() if lacks_factors else ("alpha", "beta")), *_DENSE_REST


def _grouped_order(args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[str, ...]:
    """Returns the names of `args`, the positional arguments after the operands."""
    if len(args) > 1 and is_dtype(args[1]):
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


def _named(
    function: Any, names: tuple[str, ...], args: tuple[Any, ...], keywords: dict[str, Any], aliases: dict[str, str]
) -> dict[str, Any]:
    if len(args) > len(names):
        raise TypeError(f"{function.__name__} takes the arguments after {names[-1]} as keywords")
    named = dict(zip(names, args, strict=False))
    for keyword, value in keywords.items():
        if (name := aliases.get(keyword, keyword)) in named:
            raise TypeError(f"{function.__name__} was given {name} twice")
        named[name] = value
    return named


def in_any_dense_order(function: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(function)
    def reordered(*args: Any, **keywords: Any) -> Result:
        if len(args) < 4 or (isinstance(args[3], str) and args[3] not in FORMATS):  # Only ours has a layout there.
            return function(*args, **keywords)
        return function(**_named(function, ("A", "B", *_dense_order(args[2:])), args, keywords, {}))

    return reordered


def in_any_grouped_order(function: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(function)
    def reordered(*args: Any, **keywords: Any) -> Result:
        names = ("A_list", "B_list", *_grouped_order(args[2:], keywords))
        return function(**_named(function, names, args, keywords, _ALIASES))

    return reordered
