import pytest
import torch

import gemmsmith as gs
from gemmsmith.distributed.epilogue import Epilogue
from tests.support import assert_same, fp32_precision, meta


def test_gradients_keep_a_forced_precision_where_tf32_is_allowed():
    asked, a = gs.Schedule(precision="ieee", split_k=2), meta(512, 512, dtype=torch.float32)
    schedule = Epilogue(torch.float32, torch.float32, schedule=asked).for_gradients().schedule
    with fp32_precision("tf32"):
        (plan,) = gs.explain(gs.matmul, a, a, schedule=schedule, gpu="h100").plans
    assert plan.schedule.precision == "ieee" and schedule.split_k is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_sums_are_finished_under_any_precision(backend, precision, dtype):
    sums, bias = backend.integers(40, 72, dtype=torch.float32), backend.integers(72, dtype=dtype)
    epilogue = Epilogue(dtype, dtype, bias, "relu", schedule=gs.Schedule(precision=precision))
    assert_same(epilogue.finish(sums), (sums.double() + bias).relu())
