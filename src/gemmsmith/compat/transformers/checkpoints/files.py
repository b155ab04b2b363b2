"""A checkpoint's files: which of their tensors make up each quantised weight, and whether we can honour them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from gemmsmith import QuantizedTensor
from gemmsmith.compat.transformers.layouts.schemes import Parts, Scheme

_CODES = ("weight", "weight_packed", "qweight", "weight_blocks")
# What serves an input, an output or a cache that we keep in 16 bits.
UNUSED = {"input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale"}
UNUSED |= {"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"}
# Beside a weight that looks plain, these mean that it is not.
_SIGNS = {"weight_scale", "weight_scale_inv", "weight_scales", "qzeros", "pre_quant_scale", "svdquant_lora_a"}


class Stored(NamedTuple):
    """One quantised weight of a checkpoint."""

    keys: dict[str, str]  # By the names of its parts.
    scheme: Scheme
    skeleton: QuantizedTensor  # On `meta`.


class Checkpoint:
    """The tensors of some files. A file is mapped only while it is read, so that its pages do not pile up."""

    def __init__(self, files: Sequence[str]) -> None:
        self.headers: dict[str, Tensor] = {}  # On `meta`.
        self._files: dict[str, str] = {}
        for file in map(str, files):
            with _opened(file) as (keys, read):
                self.headers |= {key: read(key).to("meta") for key in keys}
                self._files |= dict.fromkeys(keys, file)

    @contextmanager
    def reading(self) -> Iterator[Callable[[str], Tensor]]:
        """Yields a function from a key to its tensor, which is the file's own memory."""
        readers: dict[str, Callable[[str], Tensor]] = {}
        with ExitStack() as stack:

            def read(key: str) -> Tensor:
                if (file := self._files[key]) not in readers:
                    readers[file] = stack.enter_context(_opened(file))[1]
                return readers[file](key)

            yield read

    def quantized_weights(self) -> dict[str, dict[str, str]]:
        """Returns the keys of each quantised weight's parts, under the key that the weight would have if plain."""
        by_layer: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self.headers:
            by_layer[key.rpartition(".")[0]][key.rpartition(".")[2]] = key
        found = {}
        for layer, keys in by_layer.items():
            for name in {_weight_named(name, self.headers[key]) for name, key in keys.items()} - {""}:
                # Stacked experts keep several weights in one layer.
                parts = {
                    part.replace(name, "weight", 1): key
                    for part, key in keys.items()
                    if (name == "weight" or part.startswith(name)) and not part.endswith("bias")
                }
                found[f"{layer}.{name}".lstrip(".")] = parts
        return found


@contextmanager
def _opened(file: str) -> Iterator[tuple[list[str], Callable[[str], Tensor]]]:
    if file.endswith(".safetensors"):
        with safe_open(file, "pt") as handle:
            yield list(handle.keys()), handle.get_tensor
    else:
        state = torch.load(file, "cpu", weights_only=True, mmap=True)
        yield list(state), state.__getitem__


def _weight_named(name: str, tensor: Tensor) -> str:
    """Returns the name of the quantised weight that a tensor gives away, or else an empty one."""
    if name == "qweight" or name in _SIGNS:
        return "weight"
    if name.endswith(("_packed", "_blocks")) and not tensor.is_floating_point():
        return name.rpartition("_")[0]
    is_codes = tensor.itemsize == 1 and tensor.dtype != torch.bool and tensor.ndim in (2, 3)
    return name if is_codes and "scale" not in name and "zero" not in name else ""


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Puts a weight's name on whatever is wrong with it."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be loaded: {error}") from None


def checked_skeleton(scheme: Scheme, parts: Parts, known: dict[Any, QuantizedTensor]) -> QuantizedTensor:
    """Returns the weight on `meta`, if it has the parts of its scheme and no other that would change its values.

    `known` is a cache, since thousands of experts have the same few shapes.
    """
    for name in sorted(parts.keys() - {*scheme.needs, *scheme.allows, *UNUSED}):
        if name != "weight_zero_point" or parts[name].float().any():  # Older files have one of zeros, if symmetric.
            raise ValueError(f"it has a tensor {name}, which gemmsmith does not apply under the checkpoint's config")
    for name in scheme.needs:
        if name not in parts:
            raise ValueError(f"{name} is missing")
    if len(parts.keys() & set(_CODES)) != 1:
        raise ValueError("its codes are missing, or are there twice")
    signature = scheme.decode, *((name, part.shape, part.dtype) for name, part in parts.items())
    if signature not in known:
        known[signature] = decoded(scheme, parts, "meta")
    if scheme.check_values:
        scheme.check_values(parts)
    fixed_input_scale(scheme, parts)
    return known[signature]


def fixed_input_scale(scheme: Scheme, parts: Parts) -> Tensor | None:
    """Returns a copy of the scale of a layer's input, if it has one. Stacked experts have one each, and use none."""
    codes = next(parts[name] for name in _CODES if name in parts)
    if not scheme.input_scale or codes.ndim > 2:
        return None
    scale = parts[scheme.input_scale]
    if scale.numel() != 1 or not 0 < scale.item() < torch.inf:
        raise ValueError(f"{scheme.input_scale} of shape {tuple(scale.shape)} must be one positive, finite number")
    return scale.to(torch.float32, copy=True).reshape(1)


def decoded(scheme: Scheme, parts: Mapping[str, Tensor], device: Any) -> QuantizedTensor:
    """Returns the weight on a device. FP8 and int8 codes may still be the memory of `parts`."""
    moved = {name: parts[name].to(device) for name in (*scheme.needs, *scheme.allows) if name in parts}
    if scheme.exact_global_scale is not None:
        moved["weight_scale_2"] = torch.tensor(scheme.exact_global_scale, dtype=torch.float32, device=device)
    return scheme.decode(moved)
