import pytest
import torch

import gemmsmith as gs
from tests.distributed import claims
from tests.distributed.ranks import worlds


@worlds(2, 3, 4)
@pytest.mark.parametrize("check", [True, False])
def test_results_and_gradients_are_those_of_one_process(world, check):
    claims.assert_moe_is_exact(world, [9, 0, 4, 1][: world.size] if check else [5] * world.size, check)


@worlds(3)
@pytest.mark.parametrize("expert", [3, -1])
def test_ranks_that_get_no_tokens_still_answer(world, expert):
    claims.assert_moe_is_exact(world, [9, 0, 4], True, choose=expert)


@pytest.mark.parametrize("check", [True, False])
def test_quantised_tokens_weights_and_results(world, check):
    x, gate_up, down = (
        gs.quantize(torch.randn(shape), format)
        for shape, format in (((6, 64), "fp8_row"), ((4, 64, 64), "mxfp4"), ((4, 64, 32), "mxfp4"))
    )
    weights, ids = torch.rand(6, 4).topk(2)
    options = {"interleaved": True, "activation_format": "mxfp8", "out_dtype": "fp8_row"}
    result = gs.distributed.moe(
        *map(world.share, (x, gate_up, down, ids, weights)), world.group, check=check, **options
    )
    expected = world.share(gs.moe(x, gate_up, down, ids, weights, **options)).dequantize()
    assert result.format == "fp8_row" and (result.dequantize() - expected).norm() < 0.01 * expected.norm()
