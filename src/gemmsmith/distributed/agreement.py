"""`check=True`: before anything else travels, the ranks compare their calls, so that all go on or all raise."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from gemmsmith import ScheduleError, internals
from gemmsmith.distributed.transfers import Collectives

_RECORD_BYTES = 2048  # The same for every call, so that even different calls meet in one collective.
_ERRORS = (ScheduleError, ValueError, TypeError, RuntimeError)


def device_types(group: dist.ProcessGroup) -> list[str]:
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


@contextmanager
def agreement(
    group: dist.ProcessGroup, check: bool, call: str, operand: Any, settings: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Compares the ranks' calls after a `with` block.

    The block checks this rank's arguments, and fills the dictionary with what must be the same on all.
    Nothing is compared during a graph's capture, in which the host cannot read what the others send.
    """
    facts: dict[str, Any] = {"the call": call, **settings}
    check = check and not (torch.cuda.is_initialized() and internals.is_capturing())
    try:
        yield facts
    except Exception as error:
        if check:
            kind = next((index for index, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1)
            _exchange(group, [kind, str(error)], operand)
        raise
    if check:
        _compare(_exchange(group, [None, {name: str(value) for name, value in facts.items()}], operand))


def _exchange(group: dist.ProcessGroup, record: list[Any], operand: Any) -> list[Any]:
    while len(text := json.dumps(record).encode()) > _RECORD_BYTES:
        record[1] = str(record[1])[:-32]  # Only an error's message can be so long.
    payload = torch.frombuffer(bytearray(text.ljust(_RECORD_BYTES)), dtype=torch.uint8)
    if "cpu" not in (types := device_types(group)):
        device = getattr(operand, "device", None)
        payload = payload.to(device if isinstance(device, torch.device) and device.type in types else types[0])
    return [json.loads(row.tobytes()) for row in Collectives(group).all_gather(payload)().cpu().numpy()]


def _compare(records: list[Any]) -> None:
    for rank, (kind, message) in enumerate(records):
        if kind is not None:
            raise _ERRORS[kind](f"on rank {rank}, {message}")
    first = records[0][1]
    for rank, (_, facts) in enumerate(records):
        for name, value in first.items():
            if facts[name] != value:
                raise ValueError(f"{name} is {value} on rank 0 and {facts[name]} on rank {rank}; all ranks must agree")
