"""Lets a folder reach one above it without importing it. The package's `__init__.py` does the registering."""

from collections.abc import Callable

from torch import fx, nn

# `gs.nn.convert` calls each with the module that it was given, after quantising its weights.
after_quantizing: list[Callable[[nn.Module], None]] = []

# `gs.compile` calls each with Dynamo's graph and its option `symmetric_memory`. That returns None, or a pass that
# overlaps products with collectives.
overlapping_passes: list[Callable[[fx.Graph, bool], Callable[..., None] | None]] = []
