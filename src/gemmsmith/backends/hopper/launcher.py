"""Binds a plan of `gemm.cu` to a device, so that a call only patches addresses and launches."""

import ctypes
import os
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gemmsmith.backends.hopper.arguments import ListTable, map_shapes, new_arguments
from gemmsmith.backends.hopper.planning.config import KernelConfig
from gemmsmith.backends.hopper.planning.widening import weights_of, widened
from gemmsmith.backends.hopper.small import copies
from gemmsmith.backends.hopper.source import Source, gemm_source
from gemmsmith.backends.launcher import Launcher, Scratch
from gemmsmith.backends.memory import allocator
from gemmsmith.backends.protocol import Runner
from gemmsmith.ir.gemm import INDEX, OFFSETS, Gemm, scales_name
from gemmsmith.ir.kernels import Rotary
from gemmsmith.planning.plan import Plan

if TYPE_CHECKING:
    from gemmsmith.backends.hopper.driver import Device

Part = tuple[Any, list[Callable[[int], None]]]  # A tensor's part of the arguments, and what re-points its tensor maps.


def source_of(plan: Plan) -> Source:
    return gemm_source(plan.config, plan.gemm.epilogue, os.environ.get("GEMMSMITH_DEBUG") == "1")


def sources_of(plan: Plan) -> list[Source]:
    widening = [copies.widen_source(plan.gemm)] if plan.config.widens(plan.gemm) else []
    padding = [copies.pad_source(operand.layout) for operand in plan.config.copied_operands(plan.gemm)]
    return [*widening, *padding, source_of(plan)]


def bind(plan: Plan, device: "Device") -> Runner:
    gemm = plan.gemm
    if not plan.config.widens(gemm):
        return _bind_padded(plan, gemm, device)
    wide = widened(gemm)
    run, widen = _bind_padded(plan, wide, device), copies.bind_widen(gemm, wide, device, plan.mode.dependent_launch)
    places = [(gemm.names.index(name), gemm.names.index(scales_name(name))) for name, *_ in weights_of(gemm)]

    def widen_and_launch(tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        tensors = list(tensors)
        for codes, scales in places:
            tensors[codes], tensors[scales] = widen(tensors[codes], tensors[scales])
        run(tensors, scalars)

    return widen_and_launch


def _bind_padded(plan: Plan, gemm: Gemm, device: "Device") -> Runner:
    copied = plan.config.copied_operands(gemm)
    if not copied:
        return (ListLauncher if gemm.grouping == "list" else HopperLauncher)(plan, gemm, device).launch
    padded = gemm.with_operands(operand._replace(layout=operand.layout.padded(gemm.batch)) for operand in copied)
    launcher = HopperLauncher(plan, padded, device)
    copiers = {
        gemm.names.index(operand.name): copies.bind_pad(operand.layout, gemm.batch, device, plan.mode.dependent_launch)
        for operand in copied
    }

    def copy_and_launch(tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        tensors = list(tensors)
        for place, copy in copiers.items():
            tensors[place] = copy(tensors[place])
        launcher.launch(tensors, scalars)

    return copy_and_launch


def _parts_of(gemm: Gemm, config: KernelConfig, arguments: Any, device: "Device") -> dict[str, Part]:
    parts: dict[str, Part] = {
        tensor.name: (argument, []) for tensor, argument in zip(gemm.tensors, arguments.tensors, strict=False)
    }
    for place, is_edge, shape in map_shapes(gemm, config):
        address = ctypes.addressof((arguments.edge_maps if is_edge else arguments.maps)[place])
        parts[gemm.tensors[place].name][1].append(device.tensor_map(shape, address))
    if gemm.ragged:
        parts |= {OFFSETS: (arguments.grid.groups, []), INDEX: (arguments.sources, [])}
    if gemm.rotary:
        parts |= {name: (argument, []) for name, argument in zip(Rotary.INPUTS, arguments.heads.inputs, strict=True)}
    if gemm.exchange:
        parts |= {name: (arguments.exchange.buffers[at], []) for at, name in enumerate(gemm.exchange.names)}
    return parts


class HopperLauncher(Launcher):
    """Under `swap` the kernel is handed the transposed Gemm, and never knows."""

    def __init__(self, plan: Plan, gemm: Gemm, device: "Device") -> None:
        assert plan.choice
        super().__init__(plan.choice, device)
        seen = gemm.transposed if plan.config.swap else gemm
        self._all_arguments = new_arguments(seen, plan)
        self._arguments = arguments = self._all_arguments[0]
        products = [(segment, plan.config) for segment in seen.segments]
        products += [(adapter, plan.config.of_adapters) for adapter in seen.adapters]
        named = [_parts_of(*one, own, device) for one, own in zip(products, self._all_arguments, strict=True)]
        if gemm.joined_along:
            self._parts, owners = gemm.in_launch_order(*named), self._all_arguments
        else:  # Segments of K have one epilogue, whose tensors are the first's.
            self._parts, owners = [ChainMap(*named)[name] for name in gemm.names], [arguments]
        count = gemm.scalar_count
        self._scalars = [(own.scalars, slice(at * count, (at + 1) * count)) for at, own in enumerate(owners)]
        source, address = source_of(plan), ctypes.addressof(arguments)
        self._kernels = [
            device.kernel(source, launch, address, plan.mode.dependent_launch)
            for launch in plan.launches
            if launch.blocks
        ]

    def _enqueue(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], scratch: Scratch | None, stream: int
    ) -> None:
        for tensor, (argument, maps) in zip(tensors, self._parts):  # noqa: B905  # `strict` would cost 0.1 µs.
            address = tensor.data_ptr()
            if address != argument.data:
                for point_map in maps:
                    point_map(address)
                argument.data = address
        if scalars:
            for target, share in self._scalars:
                target[:] = scalars[share]
        if scratch:
            self._arguments.partials, self._arguments.counters, _ = scratch
        for kernel in self._kernels:
            kernel(stream)


class ListLauncher(HopperLauncher):
    """Addresses go into a table in device memory, and the arguments' tensor maps are only patterns."""

    def __init__(self, plan: Plan, gemm: Gemm, device: "Device") -> None:
        super().__init__(plan, gemm, device)
        assert plan.choice
        seen = gemm.transposed if plan.config.swap else gemm
        self._table, self._upload, count = ListTable(seen, plan.config), device.upload, len(gemm.members)
        places = map(seen.names.index, gemm.names)
        self._runs = [(place, slice(run * count, (run + 1) * count)) for run, place in enumerate(places)]
        nbytes = plan.choice.grid.workers * plan.config.map_slot_bytes
        self._new_slots = allocator((nbytes,), (1,), torch.uint8, device.torch_device)

    def _enqueue(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], scratch: Scratch | None, stream: int
    ) -> None:
        for place, run in self._runs:
            self._table.point(place, map(Tensor.data_ptr, tensors[run]))
        slots = self._new_slots()
        if not self._arguments.map_slots:  # A pattern needs some address, and can only be made in the context.
            for _, maps in self._parts:
                for point_map in maps:
                    point_map(slots.data_ptr())
        self._arguments.map_slots = slots.data_ptr()
        self._arguments.grid.groups.data, _table = self._upload(self._table.words, stream)  # Lives until the launch.
        super()._enqueue((), scalars, scratch, stream)
