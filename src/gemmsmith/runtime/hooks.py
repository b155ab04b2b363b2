"""Lets a folder reach one above it without importing it. The package's `__init__.py` does the registering."""

from collections.abc import Callable

from torch import nn

# `gs.nn.convert` calls each with the module that it was given, after quantising its weights.
after_quantizing: list[Callable[[nn.Module], None]] = []

# `gs.compile` calls each before it compiles. It returns a pass that overlaps products with collectives, or None.
overlapping_passes: list[Callable[[], Callable[..., None] | None]] = []
