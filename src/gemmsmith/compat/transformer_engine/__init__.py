"""TransformerEngine's GEMM functions, on gemmsmith's kernels. docs/transformer-engine.md is the manual."""

from gemmsmith.compat.transformer_engine.buffers import UserBuffer
from gemmsmith.compat.transformer_engine.checks import validate_gemm_scale
from gemmsmith.compat.transformer_engine.dense import general_gemm
from gemmsmith.compat.transformer_engine.devices import (
    get_cublas_workspace,
    get_cublas_workspace_size_bytes,
    get_tensor_device,
)
from gemmsmith.compat.transformer_engine.enums import DType
from gemmsmith.compat.transformer_engine.grouped import general_grouped_gemm
from gemmsmith.compat.transformer_engine.grouped_tensors import general_grouped_gemm_for_grouped_tensor
from gemmsmith.compat.transformer_engine.installation import install, uninstall
from gemmsmith.distributed import CommOverlapType

__all__ = [
    "CommOverlapType",
    "DType",
    "UserBuffer",
    "general_gemm",
    "general_grouped_gemm",
    "general_grouped_gemm_for_grouped_tensor",
    "get_cublas_workspace",
    "get_cublas_workspace_size_bytes",
    "get_tensor_device",
    "install",
    "uninstall",
    "validate_gemm_scale",
]
