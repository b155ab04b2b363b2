"""The kernel that finishes a log-sum-exp, on rows that take it several steps."""

import math

import pytest
import torch

from gemmsmith import backends
from gemmsmith.ir.kernels import Reduce
from gemmsmith.planning.plan import Mode


@pytest.mark.parametrize("length", [1, 5, 513, 3000])
def test_wherever_the_largest_value_is_and_whatever_it_is(kernels, length):
    ramp, noise = torch.linspace(-300, 300, length), torch.randn(length)
    rows = [noise, noise - 1e4, noise + 1e4, ramp, -ramp, ramp / 100, torch.full((length,), -math.inf)]
    for place in (0, length // 2, length - 1):
        for others, value in ((noise, math.inf), (noise, math.nan), (noise + 1e4, math.inf), (rows[6], -1e4)):
            rows.append(others.index_fill(0, torch.tensor(place), value))
    values = torch.stack(rows)[..., None]
    result = torch.full((len(rows), 1), 7.0, device=kernels.device)
    node = Reduce("logsumexp", tuple(values.shape), torch.float32)
    backends.bind_kernel(node, result.device, None, Mode())((values.to(kernels.device), result))
    expected = values.double().logsumexp(1)
    torch.testing.assert_close(result.cpu().double(), expected, rtol=2**-22, atol=2**-20, equal_nan=True)
