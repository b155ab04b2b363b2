"""Each private name of PyTorch's that gemmsmith uses still does what it is used for."""

import pytest
import torch

from gemmsmith import internals

# Launching.


@pytest.mark.gpu
def test_the_current_gpu():
    torch.cuda.init()
    assert internals.current_gpu() == torch.cuda.current_device()


@pytest.mark.gpu
def test_the_current_raw_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_raw_stream(stream.device.index) == stream.cuda_stream


@pytest.mark.gpu
def test_whether_a_capture_is_under_way():
    values = torch.zeros(1, device="cuda")
    assert not internals.is_capturing()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        values += 1
        assert internals.is_capturing()


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_the_fp32_precision(precision):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        assert internals.fp32_precision("cuda", "matmul") == precision
    finally:
        matmul.fp32_precision = before


def test_the_quick_allocator_exists():
    """We do without it, but every call then takes longer."""
    assert callable(internals.empty_on_current_gpu)


@pytest.mark.gpu
def test_the_quick_allocator_allocates_on_the_current_gpu():
    torch.cuda.init()
    tensor = internals.empty_on_current_gpu((2, 3), (1, 2), torch.bfloat16)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (1, 2), torch.bfloat16)
    assert tensor.device == torch.device("cuda", torch.cuda.current_device())


def test_whether_an_autograd_function_is_running():
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * internals.is_in_autograd_function()

    assert Asking.apply(torch.ones(1, requires_grad=True)) == 1
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not internals.is_in_autograd_function()


def test_the_back_end_of_symmetric_memory():
    assert internals.symmetric_backend(torch.device("meta")) is None
    assert internals.symmetric_backend(torch.device("cuda", 0)) in (None, "CUDA", "NCCL", "NVSHMEM")


def test_the_scaled_product():
    a, scale = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.tensor(2.0)
    result = internals.scaled_mm(a, a.T, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=False)
    assert torch.equal(result, torch.full((16, 16), 64, dtype=torch.bfloat16))
