"""`general_gemm` beside a transfer, with buffers that are filled as TransformerEngine's modules fill them."""

import sys
from types import ModuleType
from unittest import mock

import pytest
import torch

from gemmsmith.compat import transformer_engine as te
from gemmsmith.compat.transformer_engine import UserBuffer, general_gemm
from gemmsmith.runtime.settings import settings
from tests.compat.stand_ins import CommOverlapType, Quantizer, exact_product, stored, values_of
from tests.compat.test_transformer_engine import assert_near, gelu, through_gelu
from tests.distributed.ranks import worlds
from tests.support import Backend, assert_guards_intact, assert_same

BF16, FP32 = torch.bfloat16, torch.float32
AG, RS = CommOverlapType.AG, CommOverlapType.RS
TOKENS, IN, OUT = (64, 4), 160, 32
EVERYWHERE = worlds(2, pytest.param("gloo", marks=pytest.mark.gpu))


def poisoned(world, shape, dtype=FP32):
    return (
        Backend("any", world.device)
        .poisoned((torch.Size(shape[:-1]).numel(), shape[-1]), dtype)
        .unflatten(0, shape[:-1])
    )


def filled(world, whole):
    """Returns a buffer that holds only this rank's share of `whole`, and a tensor of that shape over it."""
    ub = UserBuffer(whole.flatten(0, -2).shape, whole.dtype, world.communicator(chunks=2), device=world.device)
    ub.get_buffer().view(torch.uint8).fill_(255)
    ub.copy_into_buffer(world.share(whole), local_chunk=True)
    return ub, ub.get_buffer(shape=whole.shape)


def operands(world, layout, recipe=None):
    """An A that differs between the ranks, and the whole of B."""
    a = world.integers(*{"TN": (OUT, IN), "NN": (IN, OUT), "NT": (*TOKENS, OUT)}[layout]) * (1 - 2 * world.rank)
    b = world.integers(*TOKENS, IN)
    return (stored(a, recipe), stored(b, recipe)) if recipe else (a, b)


@EVERYWHERE
@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
def test_an_input_at_its_gathered_shape_is_gathered_into_the_buffer(world, layout):
    a, b = operands(world, layout)
    (ub, view), expected = filled(world, b), exact_product(a, b, layout)
    out, copy = poisoned(world, expected.shape), poisoned(world, b.shape, BF16)
    options = {"layout": layout, "out": out, "grad": True, "bias": a, "ub": ub, "ub_type": AG, "extra_output": copy}
    result, bias_grad, _, _ = general_gemm(a, view, **options)
    assert result is out and torch.equal(view, b) and torch.equal(copy, b)
    assert_same(out, expected)
    assert_guards_intact(out)
    assert_same(bias_grad, b.double().sum((0, 1)))


@EVERYWHERE
@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
@pytest.mark.parametrize("recipe", ["per_tensor", "mx", "2d"])
def test_codes_are_gathered_into_an_fp8_buffer(world, recipe, layout):
    a, b = operands(world, layout, recipe)
    name = "_data" if recipe == "per_tensor" else "_columnwise_data" if layout == "NT" else "_rowwise_data"
    ub, view = filled(world, codes := getattr(b, name))
    vars(b).update({name: view, "_transpose_invalid": True})
    assert ub.is_fp8_ubuf()
    assert_same(general_gemm(a, b, FP32, layout, ub=ub, ub_type=AG)[0], exact_product(a, b, layout))
    assert torch.equal(view, codes)


@EVERYWHERE
def test_gelu_and_a_quantizer_follow_a_gather(world):
    (weight, x), bias = operands(world, "TN"), world.integers(OUT)
    (ub, view), z = filled(world, x), exact_product(weight, x) + bias
    y, _, saved, _ = general_gemm(weight, view, FP32, Quantizer(), True, bias=bias, ub=ub, ub_type=AG)
    assert_same(saved, z)
    assert_near(y.source, gelu(z))


@EVERYWHERE
@pytest.mark.parametrize("recipe", [None, "per_tensor", "1d", "mx"])
def test_a_communicator_gathers_the_shard_of_a_weight_gradients_b(world, recipe):
    x, shards = world.integers(256, OUT), [world.integers(128, IN) for _ in range(2)]
    shards = [stored(shard, recipe) for shard in shards] if recipe else shards
    dy = torch.cat([values_of(shard, False) for shard in shards])
    options = {"grad": True, "bias": x, "ub": world.communicator(), "ub_type": AG}
    result, bias_grad, _, _ = general_gemm(x, shards[world.rank], FP32, "NT", **options)
    assert_same(result, dy.T @ x.double())
    assert_same(bias_grad, dy.sum(0))


@EVERYWHERE
def test_a_scattered_sum_goes_to_extra_output(world):
    (weight, x), bias = (world.integers(OUT, IN), world.integers(*TOKENS, IN)), world.integers(OUT)
    ub, shard = filled(world, world.integers(*TOKENS, OUT))[0], poisoned(world, (32, 4, OUT))
    shards = world.share(weight, 1), world.share(x, 2)
    result = general_gemm(*shards, FP32, Quantizer(), bias=bias, ub=ub, ub_type=RS, extra_output=shard)
    assert result[3] is shard
    assert_same(shard, world.share(exact_product(weight, x) + bias))
    assert_guards_intact(shard)


@EVERYWHERE
def test_bulk_overlap_gathers_beside_one_gradient_and_scatters_beside_the_other(world):
    x, weight, dy = world.integers(*TOKENS, IN), world.integers(OUT, IN), world.integers(*TOKENS, OUT)
    own_weight, own_dy = world.share(weight), world.share(dy, 2)
    gathering, x_view = filled(world, x)
    scattering = UserBuffer((256, IN), FP32, gathering.communicator, device=world.device)
    dx, copy = scattering.get_buffer(shape=x.shape), poisoned(world, (32, 4, IN))
    general_gemm(own_weight, own_dy, layout="NN", out=dx, ub=gathering, ub_type=AG, bulk_overlap=True)
    assert torch.equal(x_view, x)
    assert_same(dx, exact_product(own_weight, own_dy, "NN"))

    options = {"ub": scattering, "ub_type": RS, "bulk_overlap": True, "extra_output": copy}
    assert_same(general_gemm(x_view, own_dy, FP32, "NT", **options)[0], exact_product(x, own_dy, "NT"))
    for share in (scattering.get_buffer(local_chunk=True, shape=copy.shape), copy):
        assert_same(share, world.share(exact_product(weight, dy, "NN")))


def test_a_product_beside_a_bulk_transfer_leaves_the_communicators_sms_free(world):
    ub, reserved = UserBuffer((8, 8), BF16, world.communicator(reserved_sms=24), device="cpu"), []

    def matmul(*arguments, **options):
        reserved.append(settings.read().reserved_sms)

    with mock.patch("gemmsmith.matmul", matmul):
        general_gemm(*operands(world, "TN"), ub=ub, ub_type=AG, bulk_overlap=True)
    assert reserved == [24] and settings.read().reserved_sms == 0


def test_freeing_or_saving_a_view_leaves_the_buffer_alone(world):
    ub, view = filled(world, x := world.integers(8, 16))
    view.data = torch.empty(0)
    saved = (ub.get_buffer(local_chunk=True) * torch.ones((), requires_grad=True)).sum()
    assert torch.equal(ub.get_buffer(True), world.share(x))
    ub.copy_into_buffer(x)
    saved.backward()
    assert torch.equal(ub.get_buffer(), x)
    assert not any((ub.is_fp8_ubuf(), ub.with_cublasmp(), ub.is_atomic_gemm(), ub.is_p2p_overlap()))


def test_bad_input_is_named_and_nothing_is_sent(world):
    weight, x = operands(world, "TN")
    (ub, view), out = filled(world, x), poisoned(world, (*TOKENS, OUT))
    codes, communicator = UserBuffer((256, IN), torch.uint8, ub.communicator, device="cpu"), ub.communicator
    short = {"A": world.integers(64, OUT), "B": stored(world.integers(32, IN), "1d"), "layout": "NT", "out": None}
    for options, error, message in (
        ({"B": x}, ValueError, "B must lie in the UserBuffer"),
        ({"B": ub.get_buffer(local_chunk=True), "out": None}, ValueError, "B must lie in the UserBuffer"),
        ({"A": view[:OUT, 0]}, ValueError, "A lies in the UserBuffer"),
        ({"gelu": True, "gelu_input": view[..., :OUT]}, ValueError, "gelu_input lies in the UserBuffer"),
        ({"bulk_overlap": True}, ValueError, "B lies in the UserBuffer"),
        ({"ub": codes, "ub_type": RS, "bulk_overlap": True}, TypeError, "ub holds FP8"),
        ({"ub": communicator, "bulk_overlap": True}, ValueError, "bulk_overlap"),
        ({"ub": communicator, **short}, ValueError, "whole blocks of 128"),
        ({"extra_output": world.share(x)}, ValueError, "extra_output has shape"),
        ({"bias": torch.ones(OUT + world.rank)}, (ValueError, TypeError), "bias has shape" if world.rank else "rank 1"),
    ):
        with pytest.raises(error, match=message):
            general_gemm(**{"A": weight, "B": view, "out": out, "ub": ub, "ub_type": AG} | options)
    assert out.isnan().all() and int(view.isnan().sum()) == x.numel() // 2
    for function, error, message in (
        (lambda: ub.get_buffer(shape=(3, 3)), ValueError, "shape is"),
        (lambda: ub.copy_into_buffer(x, local_chunk=True), ValueError, "input's shape"),
        (lambda: ub.copy_into_buffer(x.half()), TypeError, "input is torch.float16"),
        (lambda: UserBuffer((3, 8), BF16, communicator), ValueError, "shape is"),
        (lambda: UserBuffer((4, 8), torch.int32, communicator), TypeError, "dtype is"),
        (lambda: UserBuffer((4, 8), BF16, world.group), TypeError, "communicator must be"),
    ):
        with pytest.raises(error, match=message):
            function()


@worlds(4)
@pytest.mark.parametrize("tp_size", [2, 4])
def test_once_installed_its_constructors_make_buffers_over_runs_of_ranks(world, tp_size):
    extension = ModuleType("transformer_engine_torch")
    names = "CommOverlapHelper", "CommOverlap", "CommOverlapP2P", "bulk_overlap_ag_with_external_gemm"
    vars(extension).update({name: lambda: None for name in names})
    gemm = ModuleType("transformer_engine.pytorch.cpp_extensions.gemm")
    with mock.patch.dict(sys.modules, {module.__name__: module for module in (extension, gemm)}):
        te.install()
        helper = extension.CommOverlapHelper(world.group, world.group)
        ub = extension.CommOverlap([tp_size, 8], BF16, helper, tp_size, comm_type=AG, num_splits=4)
        other = extension.CommOverlapP2P([tp_size, 8], torch.uint8, helper, tp_size, AG, use_cublasmp=False)
        assert other.communicator is ub.communicator and other.is_fp8_ubuf()
        ub.copy_into_buffer(torch.full((8,), world.rank, dtype=BF16), local_chunk=True)
        extension.bulk_overlap_ag_with_external_gemm(ub, *ub.get_communication_stream())
        first = world.rank // tp_size * tp_size
        assert ub.get_buffer()[:, 0].tolist() == list(range(first, first + tp_size))
        with pytest.raises(ValueError, match="with_cublasmp"):
            extension.CommOverlap([tp_size, 8], BF16, helper, tp_size, use_cublasmp=True)
        te.install(world.communicator(chunks=1))
        with pytest.raises(ValueError, match="tp_size is 2"):
            extension.CommOverlap([4, 8], BF16, extension.CommOverlapHelper(), 2)
        te.uninstall()


def test_a_communicator_gathers_a_shard(world):
    options = {"ub": world.communicator(chunks=2), "ub_type": te.CommOverlapType.AG}
    (weight, x), bias = (world.integers(OUT, IN), world.integers(6, 4, IN)), world.integers(OUT)
    weight = weight * (world.rank + 1)
    out, gathered, z = poisoned(world, (6, 4, OUT)), poisoned(world, x.shape, BF16), exact_product(weight, x) + bias
    result = general_gemm(weight, world.share(x), out=out, bias=bias, extra_output=gathered, **options)
    assert result[0] is out and result[3] is gathered and torch.equal(gathered, x)
    assert_same(out, z)
    assert_guards_intact(out)

    y, _, saved, _ = general_gemm(weight, world.share(x), bias=bias, gelu=True, **options)
    assert_same(saved, z)
    assert_near(y, gelu(z))

    options |= {"layout": "NN", "grad": True, "gelu": True, "gelu_in": saved, "bias": bias}
    dx, bias_grad, _, _ = general_gemm(weight.T, world.share(x), **options)
    assert_near(dx, through_gelu(exact_product(weight, x), saved))
    assert_same(bias_grad, x.double().sum((0, 1)))


def test_a_communicator_scatters_a_sum(world):
    options = {"ub": world.communicator(chunks=2), "ub_algo": te.CommOverlapType.RS}
    (weight, x), bias = (world.integers(OUT, IN), world.integers(6, 4, IN)), world.integers(OUT)
    shards, shard = (world.share(weight, 1), world.share(x, 2)), poisoned(world, (3, 4, OUT))
    result = general_gemm(*shards, bias=bias, extra_output=shard, **options)
    assert result[0] is shard and result[3] is shard
    assert_same(shard, world.share(exact_product(weight, x) + bias))
    general_gemm(*shards, extra_output=shard, accumulate=True, alpha=2, beta=-1, **options)
    assert_same(shard, world.share(exact_product(weight, x) - bias))
    assert_guards_intact(shard)


def test_a_communicator_raises_on_every_rank(world):
    ub, (weight, x), shard = (
        world.communicator(),
        (world.integers(OUT, IN), world.integers(6, 4, IN)),
        poisoned(world, (3, 4, OUT)),
    )
    for options, error, message in (
        ({}, TypeError, "ub_type"),
        ({"ub_type": te.CommOverlapType.RS}, ValueError, "extra_output"),
        ({"ub_type": te.CommOverlapType.AG, "layout": "NT", "A": x}, ValueError, "inner sizes, 48 and 24"),
        ({"ub_type": te.CommOverlapType.RS, "extra_output": shard, "B": x[:5]}, ValueError, "ranks must divide"),
    ):
        with pytest.raises(error, match=message):
            general_gemm(**{"A": weight, "B": x, "ub": ub} | options)
    with pytest.raises((ValueError, TypeError), match="bias has shape" if world.rank else "rank 1.*GeneralGemm"):
        general_gemm(
            weight, x, bias=torch.ones(OUT + world.rank), ub=ub, ub_type=te.CommOverlapType.RS, extra_output=shard
        )
    assert shard.isnan().all()
