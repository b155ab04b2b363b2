"""Groups a program's values into kernels, each one or two products and all that is pointwise on them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gemmsmith.ops.fusion.values import Program, Shape, Value, ancestors, unfusable

CASTS = ("to_bfloat16", "to_float16", "to_float32", "copy", "detach")


@dataclass(eq=False)
class Kernel:
    """With no products, it is an epilogue with no main loop."""

    number: int
    shape: Shape
    products: list[Value] = field(default_factory=list)
    twin: str | None = None  # Which operand the two products differ in.

    @property
    def row_offsets(self) -> Value | None:
        return self.products[0].row_offsets if self.products else None


class Partition:
    """Kernels run in the order of their numbers.

    `alike(first, second)` says whether two operands lie alike in memory. With `strict`, a value that
    would need a kernel with no product is an error.
    """

    def __init__(self, program: Program, alike: Callable[[Value, Value], bool], strict: bool) -> None:
        self.kernels: list[Kernel] = []
        self.home: dict[Value, Kernel] = {}  # The kernel that computes a value from its sums.
        self.writer: dict[Value, Kernel] = {}  # The kernel that can store a value.
        self._ready: dict[Value, int] = {}  # The last kernel that a value depends on.
        self._alike, self._strict = alike, strict
        for value in ancestors(program.outputs):
            if value.is_pointwise:
                self._place_pointwise(value)
                continue
            self._ready[value] = max(map(self._stored, value.arguments), default=-1)
            if value.kind == "product":
                self._place_product(value)
        for output in program.outputs:
            self._stored(output)

    def _place_product(self, product: Value) -> None:
        for kernel in self.kernels[self._ready[product] + 1 :]:
            if len(kernel.products) == 1 and (twin := self._twin(kernel.products[0], product)):
                kernel.twin = twin
                break
        else:
            kernel = self._new_kernel(product.shape)
        kernel.products.append(product)
        self._settle(product, kernel)

    def _twin(self, first: Value, second: Value) -> str | None:
        (a, b, *offsets), (other_a, other_b, *other_offsets) = first.arguments, second.arguments
        if offsets != other_offsets or (first.detail is not None and first.detail == second.detail):
            return None
        if a is other_a and self._alike(b, other_b):
            return "b"
        return "a" if b is other_b and self._alike(a, other_a) else None

    def _place_pointwise(self, value: Value) -> None:
        """A value with no home is computed again in each later kernel that uses it."""
        self._ready[value] = ready = max((self._ready[argument] for argument in value.arguments), default=-1)
        latest = [argument for argument in value.arguments if self._ready[argument] == ready]
        if (
            ready >= 0
            and all(argument in self.home for argument in latest)
            and self.kernels[ready].shape == value.shape
        ):
            self._settle(value, self.kernels[ready])

    def _stored(self, value: Value) -> int:
        """Sees to it that a value can be in memory, and returns after which kernel it is."""
        if not value.is_pointwise or value in self.home or is_plain_cast(value, self.home):
            return self._ready[value]
        if value not in self.writer:
            if self._strict:
                raise unfusable(value.origin, _why_homeless(value))
            later = self.kernels[self._ready[value] + 1 :]
            found = next(
                (kernel for kernel in later if kernel.shape == value.shape and self._may_host(kernel, value)), None
            )
            self.writer[value] = found or self._new_kernel(value.shape)
        return self.writer[value].number

    def _may_host(self, kernel: Kernel, value: Value) -> bool:
        """A kernel with products takes on a value whose matrices its own epilogue reads anyway."""
        own = [inner for inner, home in self.home.items() if home is kernel]
        return not kernel.products or _matrices_read([value]) <= _matrices_read(own)

    def _new_kernel(self, shape: Shape) -> Kernel:
        self.kernels.append(Kernel(len(self.kernels), shape))
        return self.kernels[-1]

    def _settle(self, value: Value, kernel: Kernel) -> None:
        self.home[value] = self.writer[value] = kernel
        self._ready[value] = kernel.number


def _matrices_read(values: list[Value]) -> set[Value]:
    found, seen, waiting = set(), set(values), list(values)
    while waiting:
        value = waiting.pop()
        if value.is_pointwise:
            fresh = set(value.arguments) - seen
            seen |= fresh
            waiting += fresh
        elif value.shape == values[0].shape:
            found.add(value)
    return found


def is_plain_cast(value: Value, home: dict[Value, Kernel]) -> bool:
    """A cast of a tensor in memory, as autocast makes of an operand. PyTorch does those."""
    return value.kind in CASTS and value not in home and not value.arguments[0].is_pointwise


def _why_homeless(value: Value) -> str:
    kinds = {ancestor.kind for ancestor in ancestors([value])}
    if "product" not in kinds:
        return "it does not follow a product, so it would be a kernel of its own; compute it outside the function"
    if "reduce" in kinds:
        return (
            "it needs a finished sum or maximum, which no single tile has; return that and go on outside the function"
        )
    return "it mixes elements from different places of a product, or is larger than the product"
