import itertools
from dataclasses import replace

import pytest
import torch

from gemmsmith.cli.bench.cases import LAYOUTS
from gemmsmith.cli.bench.general import GeneralCase
from gemmsmith.cli.bench.measure import WrongResultError, errors

FP32 = GeneralCase(64, 64, 1024, dtype=torch.float32)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("case", "label", "a", "b"),
    [
        (GeneralCase(2, 4, 8), "2x4x8 TN bf16", ((2, 8), (8, 1), 0), ((8, 4), (1, 8), 0)),
        (GeneralCase(2, 4, 8, "NT", torch.float16), "2x4x8 NT fp16", ((2, 8), (1, 2), 0), ((8, 4), (4, 1), 0)),
        (
            GeneralCase(2, 4, 8, "TT", torch.float32, 3, broadcast="a"),
            "3 of 2x4x8 TT fp32, broadcast a", ((2, 8), (8, 1), 0), ((3, 8, 4), (32, 4, 1), 0),
        ),
        (
            GeneralCase(2, 4, 8, "NN", torch.float32, tf32=True, odd_offset=True),
            "2x4x8 NN tf32, odd offset", ((2, 8), (1, 2), 1), ((8, 4), (1, 8), 1),
        ),
        (
            GeneralCase(2, 5, 8, "TT", batches=3, odd_pitch=True),
            "3 of 2x5x8 TT bf16, odd pitch", ((3, 2, 8), (18, 9, 1), 0), ((3, 8, 5), (56, 7, 1), 0),
        ),
        (GeneralCase(1, 4, 8, vectors="a"), "1x4x8 TN bf16, vector a", ((8,), (1,), 0), ((8, 4), (1, 8), 0)),
        (
            GeneralCase(2, 1, 8, "TT", batches=3, broadcast="b", vectors="b", odd_offset=True, odd_pitch=True),
            "3 of 2x1x8 TT bf16, broadcast b, vector b, odd offset, odd pitch",
            ((3, 2, 8), (18, 9, 1), 1), ((8,), (3,), 1),
        ),
    ],
)  # fmt: skip
def test_operands_lie_as_the_label_says(device, case, label, a, b):
    operands = case.operands(device)
    assert str(case) == label
    assert [(one.shape, one.stride(), one.storage_offset()) for one in operands] == [a, b]
    assert {(one.dtype, one.device.type) for one in operands} == {(case.dtype, device)}
    assert case.bytes == sum(one.untyped_storage().nbytes() for one in operands) + torch.matmul(*operands).nbytes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kind_passes_its_check_and_a_wrong_result_does_not(layout):
    kinds = [(1, "", ""), (1, "", "a"), (1, "", "b"), (1, "", "ab"), (3, "", ""), (3, "a", "a"), (3, "b", "")]
    for (batches, broadcast, vectors), odd in itertools.product(kinds, (False, True)):
        m, n = 1 if "a" in vectors else 5, 1 if "b" in vectors else 6
        case = GeneralCase(m, n, 7, layout, torch.float32, batches, "", broadcast, vectors, odd, odd)
        errors(case, case.contenders("cpu", None), *case.operands("cpu"))
        with pytest.raises(WrongResultError):
            errors(case, {"off": lambda a, b: a @ b + 0.01}, *case.operands("cpu"))


def truncating(bits):
    """Returns a product of fp32 operands that keeps this many bits of their mantissas."""
    return lambda *operands: torch.matmul(*((x.view(torch.int32) & -(1 << 23 - bits)).view(x.dtype) for x in operands))


@pytest.mark.parametrize(("case", "enough", "too_few"), [(FP32, 23, 10), (replace(FP32, tf32=True), 10, 7)])
def test_the_bound_is_that_of_the_precision(case, enough, too_few):
    operands = case.operands("cpu")
    errors(case, {"fine": truncating(enough)}, *operands)
    with pytest.raises(WrongResultError):
        errors(case, {"coarse": truncating(too_few)}, *operands)


def test_a_result_that_cancels_is_not_called_wrong():
    a, b = torch.tensor([[1.0, 2**-30, -1.0]]), torch.ones(3, 1)
    case = GeneralCase(1, 1, 3, dtype=torch.float32)
    assert errors(case, {"in order": lambda a, b: a[:, :1] + a[:, 1:2] + a[:, 2:]}, a, b) == {"in order": 1}


def test_the_precision_is_restored_after_a_failure():
    before = torch.backends.cuda.matmul.fp32_precision
    with pytest.raises(ZeroDivisionError), replace(FP32, tf32=True).precision():
        raise ZeroDivisionError
    assert torch.backends.cuda.matmul.fp32_precision == before != "tf32"
