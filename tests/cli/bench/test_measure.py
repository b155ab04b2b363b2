import pytest

from gemmsmith.cli.bench.measure import floor_us
from gemmsmith.cli.bench.quantized import QuantizedCase
from gemmsmith.planning.gpus import GPUS


@pytest.mark.parametrize(("x_format", "speed"), [(None, 1), ("fp8_group", 2)])
def test_only_fp8_by_fp8_halves_the_floor(x_format, speed):
    case = QuantizedCase(4096, 4096, 4096, x_format, "fp8_block")
    plans = case.explained(case.operands("meta"), None, "h100").plans
    assert floor_us(case, plans) == pytest.approx(2 * 4096**3 / GPUS["h100"].flops_per_us / speed)
