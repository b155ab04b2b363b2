"""The winners of tuning, in memory and in a JSON file. docs/tuning.md gives the file's format."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import uuid
import warnings
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from gemmsmith.backends import best_plan
from gemmsmith.backends.disk_cache import folder
from gemmsmith.formats.table import E8M0
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.layout import Layout, dtype_name
from gemmsmith.planning.gpus import HOST, Gpu
from gemmsmith.planning.plan import Mode, Plan
from gemmsmith.planning.schedule import Schedule, ScheduleError, from_text, to_text

VERSION = 1

Table = dict[str, dict[str, dict[str, Any]]]  # By GPU and then by Gemm.

_LOCK_SECONDS = 30
_PATH_VARIABLES = (
    "GEMMSMITH_TUNING_FILE",
    "GEMMSMITH_CACHE_DIR",
    "XDG_CACHE_HOME",
    "LOCALAPPDATA",
    "HOME",
    "USERPROFILE",
)

_log = logging.getLogger("gemmsmith")
_tables: dict[Path, Table] = {}
_warned: set[Path] = set()


def path() -> Path:
    return _path_under(tuple(map(os.environ.get, _PATH_VARIABLES)))


@lru_cache(maxsize=16)
def _path_under(environment: tuple[str | None, ...]) -> Path:
    """Finds the file. The argument is only the cache's key: building a Path would be a tenth of a plan's time."""
    named = os.environ.get("GEMMSMITH_TUNING_FILE")
    return Path(os.path.expanduser(named)) if named else folder() / "tuning.json"


def plan_for(gemm: Gemm, gpu: Gpu, asked: Schedule, mode: Mode) -> Plan:
    """Plans by a tuned schedule if there is one that still runs. Nothing tuned applies under batch invariance."""
    winners = None if mode.batch_invariant or gpu is HOST else _table().get(_gpu_key(gpu))
    if winners and (winner := winners.get(gemm_key(gemm, asked, mode))) and (tuned := _parsed(winner["schedule"])):
        try:
            plan = best_plan(gemm, gpu, tuned, mode)
            return replace(plan, asked=asked, notes=(*plan.notes, f"the schedule is tuned, from {path()}"))
        except ScheduleError as error:
            _log.info("the tuned schedule of %s no longer runs: %s", gemm, error)
    return best_plan(gemm, gpu, asked, mode)


def tuned_sizes(gemm: Gemm, gpu: Gpu) -> set[int]:
    """Lists the sizes of the token axis at which a Gemm of these other sizes has a winner."""
    sizes = (r"(\d+)" if axis == gemm.token_axis else str(getattr(gemm, axis)) for axis in "mnk")
    pattern = re.compile("x".join([r"\d+", *sizes]) + " ")
    return {int(found[1]) for key in list(_table().get(_gpu_key(gpu), ())) if (found := pattern.match(key))}


def _parsed(text: str) -> Schedule | None:
    """Reads a winner's schedule, or warns. People edit these, and paste them with line ends and no-break spaces."""
    try:
        return from_text(" ".join(text.split()))
    except ScheduleError as error:
        warnings.warn(f"a winner in the tuning file {path()} is passed over: {error}", stacklevel=2)
        return None


def record(plan: Plan, asked: Schedule, mode: Mode, us: float, untuned_us: float) -> None:
    """Saves a winner. This process uses it even if the file cannot take it."""
    from filelock import FileLock

    gpu, key, file = _gpu_key(plan.gpu), gemm_key(plan.gemm, asked, mode), path()
    winner = {"schedule": to_text(plan.schedule), "us": round(us, 2), "untuned_us": round(untuned_us, 2)}
    _table().setdefault(gpu, {})[key] = winner
    target = Path(os.path.realpath(file))
    draft = target.with_name(f"{target.name}.{uuid.uuid4().hex}.draft")
    try:
        # A rename would replace a read-only file, and root has access to any.
        if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
            raise PermissionError("it is read-only")
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock", timeout=_LOCK_SECONDS):  # Others may have written since we read.
            if (contents := _read(file)) is not None:
                contents["gpus"].setdefault(gpu, {})[key] = winner
                draft.write_text(json.dumps(contents, indent=1, sort_keys=True) + "\n")
                if target.exists():
                    shutil.copymode(target, draft)
                draft.replace(target)
    except OSError as error:
        _warn(file, f"cannot be written ({error})")
        with contextlib.suppress(OSError):
            draft.unlink()


def is_saved() -> bool:
    """Says whether the file holds this process's winners."""
    return path() not in _warned and path().exists()


def _table() -> Table:
    if (file := path()) not in _tables:
        _tables.setdefault(file, (_read(file) or {"gpus": {}})["gpus"])
    return _tables[file]


def _read(file: Path) -> dict[str, Any] | None:
    """Returns the file's contents, or None for a file that must be left alone."""
    try:
        contents: dict[str, Any] = json.loads(file.read_bytes())
        if (version := contents["version"]) != VERSION:
            _warn(file, f"has format version {version!r}, and this gemmsmith reads {VERSION}")
            return None
        if not all(type(won["schedule"]) is str for table in contents["gpus"].values() for won in table.values()):
            raise ValueError("a schedule is no string")
        return contents
    except (FileNotFoundError, NotADirectoryError):
        return {"version": VERSION, "gpus": {}}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        _warn(file, f"is damaged or unreadable ({type(error).__name__}: {error})")
        return None


def _warn(file: Path, trouble: str) -> None:
    if file not in _warned:
        _warned.add(file)
        warnings.warn(
            f"the tuning file {file} {trouble}; it is left as it is, and new winners are not saved", stacklevel=2
        )


def _gpu_key(gpu: Gpu) -> str:
    return f"{gpu.name}, {gpu.sm_count} SMs"


def gemm_key(gemm: Gemm, asked: Schedule, mode: Mode) -> str:
    """Returns a Gemm's key in the file. Files outlive releases, so a change needs a new version and a migration."""
    sizes = f"{gemm.batches}x{gemm.m}x{gemm.n}x{gemm.k}"
    if gemm.members:
        members = "; ".join(gemm_key(member, Schedule(), Mode()) for member in gemm.members)
        kind, digest = "segments" if gemm.joined_along else "list", hashlib.sha256(members.encode()).hexdigest()
        sizes = f"{kind} of {len(gemm.members)} {digest[:16]}"
    # Both operands of a dual GEMM's side, and both of their scales, are written as the first is.
    firsts = {(tensor.role, tensor.side): tensor.layout for tensor in reversed(gemm.tensors) if tensor.side}
    layouts = [firsts.get((tensor.role, tensor.side), tensor.layout) for tensor in gemm.tensors]
    parts = [sizes, " ".join(map(_layout_key, layouts)), str(gemm.epilogue)]
    if gemm.ragged:
        parts.append(f"ragged {gemm.ragged.axis}{' gathered' * (gemm.ragged.gathered_from is not None)}")
        parts.append(gemm.ragged.gathered_side * (gemm.ragged.axis == "k"))
    if gemm.is_sum:
        parts.append(f"summed over {'+'.join(str(segment.k) for segment in gemm.segments + gemm.adapters)}")
    elif len(gemm.products) > 1:
        parts.append(f"twin {gemm.dual_side or gemm.wiring}")
    parts += ["rotary"] * bool(gemm.rotary)
    parts += ["tf32 allowed"] * (mode.allows_tf32 and gemm.plain_dtype == torch.float32)
    parts += [f"{mode.reserved_sms} SMs reserved"] * bool(mode.reserved_sms)
    return " | ".join(filter(None, [*parts, to_text(asked)]))


def _layout_key(layout: Layout) -> str:
    shape = "x".join(
        str(size if stride else 1)
        for size, stride in ((layout.rows, layout.row_stride), (layout.columns, layout.column_stride))
    )
    dtype = "uint8" if layout.dtype == E8M0 else dtype_name(layout.dtype)
    return f"{dtype}[{shape}{'T' if layout.row_major else 'N'}{layout.vector_bytes}]"
