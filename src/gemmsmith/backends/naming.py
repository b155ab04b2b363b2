"""Names kernels so that a profiler tells them apart, such as `gemmsmith_bf16_128x256x64_tn_silu_mul`.

A name says only what its kernel is compiled for anyway, so that names cause no further compiles.
"""

from collections.abc import Iterable, Sequence

from gemmsmith.ir.epilogue import LEAVES, Graph

_LONGEST = 100
_TYPE_WORDS = {
    "bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2",
    "float4_e2m1fn_x2": "e2m1", "float8_e8m0fnu": "e8m0",
}  # fmt: skip
_GROUPING_WORDS = {"m": "ragged", "n": "ragged", "k": "raggedk"}
_UNNAMED = (*LEAVES, "to_bfloat16", "to_float16", "to_float32", "copy", "detach")


def kernel_name(*words: object) -> str:
    """Joins the words that are not None. A dtype, or its name, becomes its short name."""
    texts = (str(word).removeprefix("torch.") for word in words if word is not None)
    return "_".join(["gemmsmith", *(_TYPE_WORDS.get(text, text) for text in texts)])[:_LONGEST].rstrip("_")


def operation_words(epilogue: Graph) -> Iterable[str]:
    return dict.fromkeys(node.operation for node in epilogue.nodes if node.operation not in _UNNAMED)


def gemm_name(
    types: Sequence[object],
    tile: Sequence[int],
    k_major: Sequence[bool],
    grouping: str | None,
    reduction: str | None,
    epilogue: Graph,
    output_codes: Iterable[object],
) -> str:
    """`types` and `k_major` are those of a and b. As in the benchmarks, "tn" is `x @ weight.T`."""
    layout = ("t" if k_major[0] else "n") + ("n" if k_major[1] else "t")
    sizes, codes, operations = "x".join(map(str, tile)), dict.fromkeys(output_codes), operation_words(epilogue)
    words = *dict.fromkeys(types), sizes, layout, _GROUPING_WORDS.get(grouping or "", grouping), reduction, *operations
    return kernel_name(*words, "to" if codes else None, *codes)
