"""Records what a function does to fake tensors, with `make_fx`, and turns that into a Program."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.utils import _pytree as pytree

from gemmsmith.formats.table import FORMATS, Format
from gemmsmith.frontend.quantized import QuantizedTensor
from gemmsmith.ops import routes
from gemmsmith.ops.admission import admit
from gemmsmith.ops.fusion.aten import Translator
from gemmsmith.ops.fusion.rewrites import Builder
from gemmsmith.ops.fusion.state import tracing
from gemmsmith.ops.fusion.values import Program, Value, unfusable, viewed
from gemmsmith.ops.quantize import traced

_OUR_FOLDERS = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, sys.modules["gemmsmith"]))
_DATA_DEPENDENT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    symbolic_shapes.GuardOnDataDependentSymNode,
)
_READS_A_VALUE = (
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "item",
    "tolist",
    "numpy",
    "nonzero",
    "equal",
    "allclose",
)


class Trace(NamedTuple):
    program: Program
    rebuild: Callable[[Sequence[Tensor]], Any]  # The function's result, from the program's outputs.
    schedules: set[str]  # That the function's own products ask for.
    scale_formats: dict[int, Format]  # For each output that is the scales of a QuantizedTensor.
    serves_all_numbers: bool  # Otherwise it holds for the numbers that it was given, and no others.


def _product(
    is_linear: bool,
    a: Any,
    b: Any,
    bias: Any = None,
    c: Any = None,
    alpha: Any = 1.0,
    beta: Any = None,
    out_dtype: Any = None,
) -> Tensor:
    terms, _, options = admit(is_linear, a, b, bias, None, alpha, beta, c, None, out_dtype, None)
    a, b = terms[:2]  # Autocast comes first, or it would cast a dequantised copy.
    return routes.product(terms._replace(a=traced(a, b), b=traced(b, a)), None, options)


def _plain(input: Any, other: Any = None, out_dtype: Any = None, *, mat2: Any = None, vec: Any = None) -> Tensor:
    return _product(False, input, next(value for value in (other, mat2, vec) if value is not None), out_dtype=out_dtype)


def _added(input: Any, mat1: Any, mat2: Any, out_dtype: Any = None, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _product(False, mat1, mat2, None, input, alpha, beta, out_dtype)


# Every product is recorded as our own operator, which PyTorch does not break up into views and copies.
_PRODUCTS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(owner, name): _plain for owner in (torch, Tensor) for name in ("matmul", "mm", "bmm", "mv")},
    **{getattr(owner, name): _added for owner in (torch, Tensor) for name in ("addmm", "baddbmm")},
    Tensor.__matmul__: _plain,
    Tensor.__rmatmul__: lambda b, a: _plain(a, b),
    F.linear: lambda input, weight, bias=None: _product(True, input, weight, bias),
}


def _place(frames: Iterable[traceback.FrameSummary]) -> str:
    frame = next((frame for frame in reversed(list(frames)) if not frame.filename.startswith(_OUR_FOLDERS)), None)
    return (
        f"at {frame.filename}, line {frame.lineno} (`{frame.line}`)"
        if frame and "concurrent" not in frame.filename
        else "in the activation"
    )


class _Watcher(torch.overrides.TorchFunctionMode):
    """Sees each of the user's calls, and notes its name and line on the nodes that it records."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, proxy = getattr(func, "__name__", str(func)), kwargs or {}, proxy_tensor.get_proxy_mode()
        if proxy is None:  # PyTorch's own arithmetic on symbols.
            return func(*args, **kwargs)
        if name == "__get__":
            name = func.__self__.__name__
        origin = f"{name.removesuffix('.default').strip('_')} {_place(traceback.extract_stack())}"
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        tensors = [part for tensor in tensors for part in _tensors_of(tensor)]
        if not all(isinstance(tensor, fake_tensor.FakeTensor) for tensor in tensors):
            raise unfusable(
                origin,
                "it uses a tensor that the function does not name itself, such as an attribute; "
                "pass it in as an argument",
            )
        if name in _READS_A_VALUE:
            raise unfusable(origin, "it needs a tensor's value on the host, as a branch does; use torch.where")
        if kwargs.get("out") is not None:
            raise unfusable(origin, "it writes to out; return the value instead")
        if tensors and not torch.is_grad_enabled():
            raise unfusable(
                origin, "it is under no_grad or in an autograd.Function, which would be lost; use .detach()"
            )
        try:
            result = _PRODUCTS.get(func, func)(*args, **kwargs)
        except _DATA_DEPENDENT as error:
            raise unfusable(origin, "it depends on a tensor's value") from error
        for node in reversed(proxy.tracer.graph.nodes):
            if node.meta.setdefault("origin", origin) is not origin:
                break
            node.meta["detaches"] = name in ("detach", "detach_", "data")  # Some versions record a plain alias.
        return result


@cache
def _tracing_thread(process: int) -> ThreadPoolExecutor:
    """It sees none of the caller's modes and transforms, and runs one trace at a time, as make_fx needs.

    It lives on, because PyTorch may keep a pointer into the first thread that made a fake tensor.
    """
    return ThreadPoolExecutor(1, "gemmsmith-trace")


def trace(
    function: Callable[..., Any], values: Sequence[Tensor | float], autocast: torch.dtype | None, numbers_may_vary: bool
) -> Trace:
    """`function` takes `values`."""
    thread = _tracing_thread(os.getpid())
    if numbers_may_vary and any(not isinstance(value, Tensor) for value in values):
        attempt = thread.submit(_trace, function, values, autocast, True)
        if attempt.exception() is None:
            return attempt.result()
    # The function needs its numbers' values, to branch for instance, or is at fault either way.
    return thread.submit(_trace, function, values, autocast, False).result()


def _trace(
    function: Callable[..., Any], values: Sequence[Any], autocast: torch.dtype | None, numbers_vary: bool
) -> Trace:
    tensors = [value for value in values if isinstance(value, Tensor)]
    symbolic = any(isinstance(size, torch.SymInt) for tensor in tensors for size in (*tensor.shape, *tensor.stride()))
    mode = tensors[0].fake_mode if symbolic else fake_tensor.FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv())  # type: ignore[attr-defined]
    assert mode.shape_env
    numbers_vary = numbers_vary and not symbolic
    with mode:
        fakes = [
            torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
            if isinstance(value, Tensor)
            else torch.empty((), dtype=torch.float64)
            for value in values
        ]
    device = next((tensor.device.type for tensor in tensors if tensor.ndim), "cpu")
    structure: list[Any] = []

    def recorded(*fakes: Tensor) -> list[Tensor]:
        pairs = zip(fakes, values, strict=True)
        given = [fake if isinstance(value, Tensor) else fake.item() if numbers_vary else value for fake, value in pairs]
        with _Watcher(), torch.autocast(device, autocast) if autocast else nullcontext():
            leaves, spec = pytree.tree_flatten(function(*given))
        results = [part for leaf in leaves for part in _tensors_of(leaf)]
        if not results or not all(isinstance(result, fake_tensor.FakeTensor) for result in results):
            raise ValueError(
                "a fused function must return tensors that it has computed, alone or in a tuple, list or dict"
            )
        structure[:] = spec, leaves
        return results

    tracing.active = True
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols():
        module = proxy_tensor.make_fx(recorded)(*fakes)
    program, schedules = _translate(module, values)
    spec, leaves = structure
    ends = accumulate(len(_tensors_of(leaf)) for leaf in leaves)
    formats = {
        end - 1: FORMATS[leaf.format] for leaf, end in zip(leaves, ends, strict=True) if type(leaf) is QuantizedTensor
    }
    return Trace(program, _rebuilder(spec, leaves), schedules, formats, numbers_vary or len(tensors) == len(values))


def _tensors_of(leaf: Any) -> tuple[Any, ...]:
    return () if leaf is None else (leaf._codes, leaf._scales) if type(leaf) is QuantizedTensor else (leaf,)


def _rebuilder(spec: Any, leaves: list[Any]) -> Callable[[Sequence[Tensor]], Any]:
    def maker(leaf: Any) -> Callable[[Iterator[Tensor]], Any]:
        if type(leaf) is not QuantizedTensor:
            return (lambda _: None) if leaf is None else next
        form = leaf._form
        return lambda outputs: QuantizedTensor(next(outputs), next(outputs), form)

    makers = [maker(leaf) for leaf in leaves]
    if spec.is_leaf():
        return lambda outputs: makers[0](iter(outputs))
    if spec == pytree.tree_structure((0,) * makers.count(next)):
        return tuple

    def rebuild(outputs: Sequence[Tensor]) -> Any:
        remaining = iter(outputs)
        return pytree.tree_unflatten([make(remaining) for make in makers], spec)

    return rebuild


def _translate(module: torch.fx.GraphModule, given: Sequence[Any]) -> tuple[Program, set[str]]:
    builder, sources = Builder(), list[Value]()
    translator = Translator(builder)
    known: dict[torch.fx.Node, Any] = {}
    *nodes, output = module.graph.nodes
    for node in nodes:
        builder.origin, result = node.meta.get("origin", "arithmetic on a number"), node.meta.get("val")
        if node.op == "placeholder":
            kind = "source" if isinstance(given[len(sources)], Tensor) else "number"
            known[node] = builder.value(kind, (), tuple(result.shape), result.dtype, len(sources))
            sources.append(known[node])
        elif node.op == "get_attr":
            constant = getattr(module, node.target)
            if constant.numel() != 1:
                raise unfusable(builder.origin, "it makes a tensor of constants; make it outside and pass it in")
            known[node] = builder.constant(constant.item(), tuple(constant.shape), constant.dtype)
        elif node.target is torch.ops.aten._local_scalar_dense.default:
            known[node] = known[node.args[0]]
        elif node.meta.get("detaches"):
            known[node] = builder.apply("detach", known[node.args[0]])
        elif _is_about_sizes(node, known):
            known[node] = result
        else:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.target is torch.ops.aten._to_copy.default and result.device != node.args[0].meta["val"].device:
                raise unfusable(builder.origin, "it moves a tensor to another device")
            if getattr(node.target, "_schema", None) and node.target._schema.is_mutable:
                _check_in_place(node, args[0], builder.origin)
            known[node] = translator.translate(node.target, result, args, kwargs)
    program = builder.program(sources, [known[node] for node in output.args[0]])
    recorded, inputs = ([node.meta["val"] for node in group] for group in (output.args[0], nodes[: len(sources)]))
    return _as_recorded(program, recorded, inputs, builder), translator.schedules


def _is_about_sizes(node: Any, known: dict[Any, Any]) -> bool:
    result = node.meta.get("val")
    from_numbers = any(isinstance(known[argument], Value) for argument in node.all_input_nodes)
    return isinstance(result, torch.SymInt | int) or (isinstance(result, torch.SymFloat) and not from_numbers)


def _as_recorded(program: Program, recorded: list[Tensor], inputs: list[Any], builder: Builder) -> Program:
    """Outputs are contiguous where eager PyTorch's are, and share no memory that its do not."""
    owners = {viewed(source): _storage(tensor) for source, tensor in zip(program.sources, inputs, strict=True)}
    outputs: list[Value] = []
    for value, tensor in zip(program.outputs, recorded, strict=True):
        if owners.setdefault(viewed(value), _storage(tensor)) != _storage(tensor):
            value = builder.value("contiguous", (value,), value.shape, value.dtype, f"copy {len(outputs)}")
        outputs.append(builder.contiguous(value) if tensor.is_contiguous() else value)
    return program._replace(outputs=tuple(outputs))


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _check_in_place(node: Any, target: Value, origin: str) -> None:
    """In place is as good as out of place where nothing else sees that memory."""
    storage = _storage(node.meta["val"])
    for other in node.graph.nodes:
        if other is node:
            return
        results = other.meta.get("val")
        shares = isinstance(results, Tensor) and _storage(results) == storage
        if shares and (other.op == "placeholder" or any(user > node for user in other.users)):
            raise unfusable(origin, "it changes an argument, or memory that another view shows; write it out of place")
