"""Groups a program's nodes into kernels, each one or two products and all that is pointwise on them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gemmsmith.ir.builder import OWN_KERNEL
from gemmsmith.ir.program import PRODUCTS, Node, ancestors, unfusable
from gemmsmith.ir.sizes import Shape
from gemmsmith.passes.layouts import is_plain_cast

# By a kernel with no product. Otherwise one would get all the gradients of a long list, and too many tensors.
_MOST_HOSTED = 4


@dataclass(eq=False)
class Kernel:
    """The nodes that become one Gemm. With no products, it is an epilogue with no main loop."""

    number: int
    shape: Shape
    products: list[Node] = field(default_factory=list)
    computed: list[Node] = field(default_factory=list)  # Its products, and the nodes that it makes from them.
    hosted: list[Node] = field(default_factory=list)  # The nodes that it stores and that need none of its products.

    @property
    def row_offsets(self) -> Node | None:
        return self.products[0].row_offsets if self.products else None

    @property
    def group_multiple(self) -> int:
        return int(self.products[0].attribute.group_multiple) if self.products else 1


class Partition:
    """Gives each product and pointwise node a kernel. Kernels run in the order of their numbers.

    `alike(first, second)` says whether two operands lie alike in memory. With `strict`, a node that would need a
    kernel with no product is refused.
    """

    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[Node], alike: Callable[[Node, Node], bool], strict: bool
    ) -> None:
        self.kernels: list[Kernel] = []
        self.home: dict[Node, Kernel] = {}  # The kernel that computes a node from its accumulators.
        self.writer: dict[Node, Kernel] = {}  # The kernel that can store a node.
        self._ready: dict[Node, int] = {}  # The last kernel that a node depends on.
        self._readers: dict[Node, list[Kernel]] = defaultdict(list)  # Of each operand.
        self._alike, self._strict = alike, strict
        self._nodes = nodes
        for node in nodes:
            if node.is_pointwise:
                self._place_pointwise(node)
                continue
            self._ready[node] = max(map(self._stored, node.arguments), default=-1)
            if node.operation in PRODUCTS:
                self._place_product(node)
        for output in outputs:
            self._stored(output)

    def _place_product(self, product: Node) -> None:
        sharing = [kernel for operand in product.arguments[:2] for kernel in self._readers[operand]]
        hosts = [
            kernel for kernel in sharing if kernel.number > self._ready[product] and self._can_join(kernel, product)
        ]
        kernel = min(hosts, key=lambda host: host.number) if hosts else self._new_kernel(product.shape)
        kernel.products.append(product)
        for operand in product.arguments[:2]:
            self._readers[operand].append(kernel)
        self._settle(product, kernel)

    def _can_join(self, kernel: Kernel, second: Node) -> bool:
        """Two products share a kernel if they share one operand, and the other two lie alike."""
        first, *others = kernel.products
        if "products" in (first.operation, second.operation):
            return False
        (a, b, *offsets), (other_a, other_b, *other_offsets) = first.arguments, second.arguments
        in_one_list = first.attribute.list_key and first.attribute.list_key == second.attribute.list_key
        if others or offsets != other_offsets or in_one_list:
            return False
        if a is other_a:
            return self._alike(b, other_b) and not self._are_better_side_by_side(first, second)
        return b is other_b and self._alike(a, other_a)

    def _are_better_side_by_side(self, first: Node, second: Node) -> bool:
        """Says whether two products that share `a` should be segments of N, and not a dual GEMM.

        Segments take more than two weights, and can finish heads. But no epilogue of theirs sees both products.
        """
        a, *_ = first.arguments
        sharers = sum(node.operation == "product" and node.arguments[0] is a for node in self._nodes)
        has_heads = any(node.operation in ("rotary", "put") for node in self._nodes)
        if len(first.arguments) > 2 or first.attribute.list_key or not (sharers > 2 or has_heads):
            return False
        of_first, of_second = {first}, {second}
        for node in self._nodes:
            for followers in (of_first, of_second) if node.is_pointwise else ():
                if not followers.isdisjoint(node.arguments):
                    followers.add(node)
        return of_first.isdisjoint(of_second)

    def _place_pointwise(self, node: Node) -> None:
        """Gives a node to the last kernel that it depends on, if it can. Otherwise each user computes it again."""
        self._ready[node] = ready = max([self._ready[argument] for argument in node.arguments], default=-1)
        latest = [argument for argument in node.arguments if self._ready[argument] == ready]
        if ready >= 0 and all(argument in self.home for argument in latest) and self.kernels[ready].shape == node.shape:
            self._settle(node, self.kernels[ready])

    def _stored(self, node: Node) -> int:
        """Sees to it that a node can be in memory, and returns after which kernel it is."""
        if not node.is_pointwise or node in self.home or is_plain_cast(node):
            return self._ready[node]
        if node not in self.writer:
            if self._strict and node.attribute != OWN_KERNEL:
                raise unfusable(node.origin, _why_homeless(node))
            later = (kernel for kernel in self.kernels[self._ready[node] + 1 :] if kernel.shape == node.shape)
            host = next((kernel for kernel in later if _may_host(kernel, node)), None)
            self.writer[node] = host or self._new_kernel(node.shape)
            self.writer[node].hosted.append(node)
        return self.writer[node].number

    def _new_kernel(self, shape: Shape) -> Kernel:
        self.kernels.append(Kernel(len(self.kernels), shape))
        return self.kernels[-1]

    def _settle(self, node: Node, kernel: Kernel) -> None:
        self.home[node] = self.writer[node] = kernel
        self._ready[node] = kernel.number
        kernel.computed.append(node)


def _may_host(kernel: Kernel, node: Node) -> bool:
    """Says whether a kernel may store a node that needs none of its products: it must read its matrices anyway."""
    if kernel.products:
        return _matrices_read([node]) <= _matrices_read(kernel.computed)
    return len(kernel.hosted) < _MOST_HOSTED


def _matrices_read(nodes: list[Node]) -> set[Node]:
    found, seen, waiting = set(), set(nodes), list(nodes)
    while waiting:
        node = waiting.pop()
        if node.is_pointwise:
            fresh = set(node.arguments) - seen
            seen |= fresh
            waiting += fresh
        elif node.shape == nodes[0].shape:
            found.add(node)
    return found


def _why_homeless(node: Node) -> str:
    operations = {ancestor.operation for ancestor in ancestors([node])}
    if "product" not in operations:
        return "it does not follow a product, so it would be a kernel of its own; compute it outside the function"
    if "reduce" in operations:
        return (
            "it needs a finished sum or maximum, which no single tile has; return that and go on outside the function"
        )
    return "it mixes elements from different places of a product, or is larger than the product"
