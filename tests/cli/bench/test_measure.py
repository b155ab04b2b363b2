import pytest
import torch

from gemmsmith.cli.bench import measure
from gemmsmith.cli.bench.measure import floor_us
from gemmsmith.cli.bench.quantized import QuantizedCase
from gemmsmith.planning.gpus import GPUS


@pytest.mark.parametrize(("x_format", "speed"), [(None, 1), ("fp8_group", 2)])
def test_only_fp8_by_fp8_halves_the_floor(x_format, speed):
    case = QuantizedCase(4096, 4096, 4096, x_format, "fp8_block")
    plans = case.explained(case.operands("meta"), None, "h100").plans
    assert floor_us(case, plans) == pytest.approx(2 * 4096**3 / GPUS["h100"].flops_per_us / speed)


def test_the_rivals_block_scales_lie_as_cublas_reads_them():
    x, weight, codes, _, x_scales, weight_scales = QuantizedCase(5, 256, 640, "fp8_group", "fp8_block").operands("cpu")
    assert codes.shape == (8, 640) and torch.equal(codes[:5].float(), x.codes.float())
    assert x_scales.stride() == (1, 8) and torch.equal(x_scales[:5], x.scales)
    assert (weight_scales.shape, weight_scales.stride()) == ((5, 2), (1, 5))
    assert torch.equal(weight_scales.as_strided((2, 8), (8, 1))[:, :5], weight.scales)


@pytest.mark.parametrize(("brief", "races"), [(False, 2), (True, 1)])
def test_a_brief_measurement_has_no_spaced_race(monkeypatch, brief, races):
    case, raced = QuantizedCase(4, 128, 128, None, "mxfp4"), []
    monkeypatch.setattr(measure, "input_sets", lambda case, device: [case.operands("cpu")])
    monkeypatch.setattr(measure, "floor_us", lambda *_: 1.0)
    monkeypatch.setattr(measure, "_with_kernels_between", dict)
    monkeypatch.setattr(measure.timing, "race", lambda calls, *_, **__: raced.append(1) or dict.fromkeys(calls, 2.0))
    row = measure.measure(case, "cuda", None, False, 0.0, brief=brief)
    assert (len(raced), row.ratio, row.spaced_ratio) == (races, 1, None if brief else 1)
