"""Small checkpoints in folders with the names that the guide asks the hub for, so that its examples need no network."""

import pytest

transformers = pytest.importorskip("transformers")
from tokenizers import Tokenizer, models  # noqa: E402

from tests.compat.checkpoints import makers, support  # noqa: E402


def write_stand_ins(root):
    pytest.importorskip("accelerate")
    settings = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}
    coded, _ = support.checkpoint(root, support.tiny("qwen3"), makers.awq_by_hand, settings)
    (root / "Qwen").mkdir()
    (root / "plain").rename(root / "Qwen/Qwen3-8B")
    words = Tokenizer(models.WordLevel({f"word{index}": index for index in range(64)}, "word5"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(coded)
    coded.rename(root / "Qwen/Qwen3-8B-AWQ")
