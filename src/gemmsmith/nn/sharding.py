"""A quantised weight under FSDP2: a DTensor that holds a `Shard`, and whose state is a DTensor for each part."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.frontend.quantized.shard import Shard, divided_parts
from gemmsmith.frontend.quantized.views import cuts_a_block
from gemmsmith.nn import state

_PART_INDEX = {"codes": 0, "scales": 1, "zeros": 1, "global_scale": 2}


def held_by(weight: Any) -> gs.QuantizedTensor | None:
    """Returns the codes of a weight that are on this rank, or None if it is plain."""
    if isinstance(weight, gs.QuantizedTensor):
        return weight
    local = internals.local_tensor(weight)
    return local.held if isinstance(local, Shard) else None


def keep_codes(sharded: Any, whole: gs.QuantizedTensor) -> None:
    """Swaps the dequantised rows that FSDP2 has just cut from `whole` for their codes, where the cut allows it."""
    local, (*outer, inner) = internals.local_tensor(sharded), sharded.placements
    length, rest = divmod(whole.shape[0], sharded.device_mesh.size(-1))
    is_by_rows = inner.is_shard(0) and all(placement.is_replicate() for placement in outer)
    if is_by_rows and not rest and not cuts_a_block(whole, 0, 0, length) and local.device == whole.device:
        rows = whole.narrow(0, sharded.device_mesh.get_coordinate()[-1] * length, length)
        if local.is_meta or (
            local.shape == rows.shape and torch.allclose(local, rows.dequantize(local.dtype), 0, 0, True)
        ):
            internals.set_local_tensor(sharded, Shard(rows.clone()))
            local.untyped_storage().resize_(0)  # FSDP holds it until the first call.
            return
    warnings.warn(
        f"a weight of shape {tuple(whole.shape)} in {whole.format!r} was sharded as its dequantised values, which take "
        "more memory, since the ranks do not get equal runs of whole blocks on its device; to keep it quantised and "
        "whole on each rank, list it in fully_shard's ignored_params",
        stacklevel=3,
    )


def stored_part(weight: Any, suffix: str) -> Tensor:
    """Returns a part as `state.stored_part` does, but as a DTensor if the ranks each hold some of it."""
    held = held_by(weight)
    assert held is not None
    part = state.stored_part(held, suffix)
    return part if held is weight or not _is_divided(held, state.PARTS[suffix]) else _spread(part, weight)


def check_ranks_agree(parts: dict[str, Any], held: gs.QuantizedTensor) -> None:
    """Refuses new zero points among several ranks. `broadcast_from_rank0` would send the others only the codes."""
    has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if has_peers and "zeros" in parts and not held._form.row.has_zeros:
        raise ValueError("it has zero points, which other ranks may not get; first assign a weight that has some")


def own_rows(parts: dict[str, Any], weight: Any) -> dict[str, Tensor]:
    """Cuts a state's entries for a weight, which may be whole or sharded, to what this rank holds of that weight."""
    held = held_by(weight)
    assert held is not None
    if held is weight:
        return parts
    mesh, rows = weight.device_mesh, {}
    for name, part in parts.items():
        if (local := internals.local_tensor(part)) is None:
            rows[name] = part.chunk(mesh.size(-1))[mesh.get_coordinate()[-1]] if _is_divided(held, name) else part
        elif (part.device_mesh, part.placements) != (mesh, weight.placements):
            raise ValueError(f"its {name} are placed as {part.placements}, and must be as {weight.placements}")
        elif isinstance(local, Shard):
            rows[name] = local.held.codes if len(parts) > 1 else local.held
        else:
            rows[name] = local
    return rows


def in_place_of(weight: Any, rows: Any) -> Any:
    """Returns a weight that holds `rows` on this rank, and is sharded if `weight` is."""
    return rows if isinstance(weight, gs.QuantizedTensor) else nn.Parameter(_spread(Shard(rows.clone()), weight), False)


def _is_divided(held: gs.QuantizedTensor, name: str) -> bool:
    return [*divided_parts(held), False][_PART_INDEX[name]]


def _spread(local: Tensor, like: Any) -> Any:
    return type(like).from_local(local, like.device_mesh, like.placements, run_check=False)
