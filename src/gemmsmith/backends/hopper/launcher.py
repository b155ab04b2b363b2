"""Binds a plan to a device, so that a call only patches addresses and launches."""

import ctypes
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gemmsmith.backends.hopper.arguments import map_shapes, new_arguments
from gemmsmith.backends.hopper.driver import Device
from gemmsmith.backends.hopper.source import Source, gemm_source
from gemmsmith.backends.memory import allocator
from gemmsmith.backends.reference import view
from gemmsmith.planning.grid import counter_count, workspace_bytes
from gemmsmith.planning.plan import Plan
from gemmsmith.problem import Layout, Problem


def source_of(plan: Plan) -> Source:
    assert plan.hopper
    return gemm_source(plan.hopper.block, plan.problem.epilogue, os.environ.get("GEMMSMITH_DEBUG") == "1")


def bind(plan: Plan, device: Device) -> Callable[[Sequence[Tensor], Sequence[float]], None]:
    assert plan.hopper
    problem, block = plan.problem, plan.hopper.block
    names = [name for name, padded in zip("ba" if block.swap else "ab", block.padded, strict=True) if padded]
    if not names:
        return Launcher(plan, problem, device).launch
    layouts = {name: getattr(problem, name).padded(problem.batch) for name in names}
    launcher = Launcher(plan, replace(problem, **layouts), device)

    def copy_and_launch(tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        tensors = list(tensors)
        for index, name in enumerate(problem.operand_names):
            if name in layouts:
                tensors[index] = _padded_copy(tensors[index], getattr(problem, name), layouts[name], problem.batch)
        launcher.launch(tensors, scalars)

    return copy_and_launch


def _padded_copy(tensor: Tensor, layout: Layout, padded: Layout, batch: tuple[int, ...]) -> Tensor:
    copy = tensor.new_empty(layout.padded_bytes(batch) // layout.dtype.itemsize)
    view(copy, padded, batch).copy_(view(tensor.detach(), layout, batch))
    return copy


class Launcher:
    def __init__(self, plan: Plan, problem: Problem, device: Device) -> None:
        assert plan.hopper
        block, grid = plan.hopper.block, plan.hopper.grid
        problem = problem.transposed if block.swap else problem
        self._device = device
        self._arguments = arguments = new_arguments(problem, plan.hopper)
        self._scalars = arguments.scalars
        # For each tensor, in the caller's order: its part of the arguments, and what re-points its tensor map.
        self._tensors = [
            (tensor, shape and device.tensor_map(shape, ctypes.addressof(tensor)))
            for tensor, shape in zip(arguments.tensors, map_shapes(problem, block), strict=True)
        ]
        if block.swap:
            self._tensors[:2] = reversed(self._tensors[:2])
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
            for tensor, (argument, point_map) in zip(tensors, self._tensors, strict=False):
                address = tensor.data_ptr()
                if address != argument.data:
                    if point_map:
                        point_map(address)
                    argument.data = address
            if scalars:
                self._scalars[:] = scalars
            try:
                for kernel in self._kernels:
                    kernel(stream)
            except BaseException:
                device.counters.abandon(stream)
                raise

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
