"""Binds a plan to a device, so that a call only patches addresses and launches."""

import ctypes
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemmsmith.backends.hopper import padding
from gemmsmith.backends.hopper.arguments import ListTable, map_shapes, new_arguments
from gemmsmith.backends.hopper.driver import Device
from gemmsmith.backends.hopper.source import Source, gemm_source
from gemmsmith.backends.memory import allocator
from gemmsmith.ir.gemm import Layout, Problem
from gemmsmith.planning.hopper.grid import counter_count, map_slot_bytes, workspace_bytes
from gemmsmith.planning.plan import Plan


def source_of(plan: Plan) -> Source:
    assert plan.hopper
    return gemm_source(plan.hopper.block, plan.problem.epilogue, os.environ.get("GEMMSMITH_DEBUG") == "1")


def sources_of(plan: Plan) -> list[Source]:
    return [*map(padding.source_of, _copied(plan).values()), source_of(plan)]


def _copied(plan: Plan) -> dict[str, Layout]:
    assert plan.hopper
    block = plan.hopper.block
    return {name: block.copy_layout(plan.problem, name) for name in "ab" if block.padded[block.side_of(name)]}


def bind(plan: Plan, device: Device) -> Callable[[Sequence[Tensor], Sequence[float]], None]:
    assert plan.hopper
    problem, layouts = plan.problem, _copied(plan)
    if problem.members:
        return ListLauncher(plan, problem, device).launch
    padded: dict[str, Any] = {name: layout.padded(problem.batch) for name, layout in layouts.items()}
    if not padded:
        return Launcher(plan, problem, device).launch
    launcher = Launcher(plan, replace(problem, **padded), device)
    copiers = {
        index: padding.bind(layouts[name], problem.batch, device, plan.hopper.dependent_launch)
        for index, name in enumerate(problem.operand_names)
        if name in layouts
    }

    def copy_and_launch(tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        tensors = list(tensors)
        for index, copy in copiers.items():
            tensors[index] = copy(tensors[index])
        launcher.launch(tensors, scalars)

    return copy_and_launch


class Launcher:
    def __init__(self, plan: Plan, problem: Problem, device: Device) -> None:
        assert plan.hopper
        block, grid = plan.hopper.block, plan.hopper.grid
        problem = problem.transposed if block.swap else problem
        self._device = device
        self._arguments = arguments = new_arguments(problem, plan.hopper)
        self._scalars = arguments.scalars
        # For each tensor, in the caller's order: its part of the arguments, and what re-points its tensor maps.
        self._tensors: list[tuple[Any, list[Callable[[int], None]]]] = []
        for index, shapes in enumerate(map_shapes(problem, block)):
            places = zip(shapes, (arguments.maps, arguments.edge_maps), strict=True)
            maps = [device.tensor_map(shape, ctypes.addressof(own[index])) for shape, own in places if shape]
            self._tensors.append((arguments.tensors[index], maps))
        self._tensors += [(scales, []) for scales in arguments.tensors[len(self._tensors) :]]
        self._tensors = [self._tensors[place] for place in block.places]
        if problem.ragged:
            self._tensors += [(arguments.grid.groups, []), (arguments.sources, [])]
        source, address = source_of(plan), ctypes.addressof(arguments)
        self._kernels = [
            device.kernel(source, launch, address, plan.hopper.dependent_launch)
            for launch in plan.launches
            if launch.blocks
        ]
        self._workspace_bytes, self._counters = workspace_bytes(block, grid), counter_count(block, grid)
        empty = allocator((self._workspace_bytes,), (1,), torch.uint8, device.torch_device)
        self._new_workspace = (lambda: empty().zero_()) if block.reduction == "atomic" else empty

    def launch(self, tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        device = self._device
        if not device.is_current():
            with device.made_current():
                return self.launch(tensors, scalars)
        stream = device.current_stream()
        with device.lock:
            # Scratch memory is freed when this returns, and PyTorch reuses it only later in the stream.
            _scratch = self._attach_scratch(stream) if self._workspace_bytes else None
            _table = self._point_at(tensors, stream)
            if scalars:
                self._scalars[:] = scalars
            try:
                for kernel in self._kernels:
                    kernel(stream)
            except BaseException:
                device.counters.abandon(stream)
                raise

    def _point_at(self, tensors: Sequence[Tensor], stream: int) -> object:
        """Returns what must live until the launch."""
        for tensor, (argument, maps) in zip(tensors, self._tensors, strict=False):
            address = tensor.data_ptr()
            if address != argument.data:
                for point_map in maps:
                    point_map(address)
                argument.data = address
        return None

    def _attach_scratch(self, stream: int) -> list[Tensor]:
        device = self._device
        scratch = [self._new_workspace()]
        self._arguments.partial_sums = scratch[0].data_ptr()
        if self._counters:
            address = device.counters.take(stream, self._counters)
            if address is None:
                scratch.append(torch.zeros(self._counters, dtype=torch.int32, device=device.torch_device))
                address = scratch[1].data_ptr()
            self._arguments.counters = address
        return scratch


class ListLauncher(Launcher):
    """Addresses go into a table in device memory, and the arguments' tensor maps are only patterns."""

    def __init__(self, plan: Plan, problem: Problem, device: Device) -> None:
        super().__init__(plan, problem, device)
        assert plan.hopper
        block, count = plan.hopper.block, len(problem.members)
        self._table = ListTable(problem.transposed if block.swap else problem, block)
        self._runs = [(place, slice(index * count, (index + 1) * count)) for index, place in enumerate(block.places)]
        nbytes = map_slot_bytes(block, plan.hopper.grid)
        self._new_slots = allocator((nbytes,), (1,), torch.uint8, device.torch_device)

    def _point_at(self, tensors: Sequence[Tensor], stream: int) -> object:
        for place, run in self._runs:
            self._table.point(place, map(Tensor.data_ptr, tensors[run]))
        slots = self._new_slots()
        if not self._arguments.map_slots:  # A pattern needs some address, and can only be made in the context.
            for _, maps in self._tensors:
                for point_map in maps:
                    point_map(slots.data_ptr())
        self._arguments.map_slots = slots.data_ptr()
        self._arguments.grid.groups.data, table = self._device.upload(self._table.words, stream)
        return slots, table
