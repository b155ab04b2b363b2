"""Each family through quantising, saving and loading, against the stock model in float64."""

import copy

import pytest
import torch

from gemmsmith.formats.table import FORMATS

transformers = pytest.importorskip("transformers")
from gemmsmith.compat.transformers import convert, from_pretrained  # noqa: E402
from tests.compat.checkpoints import support  # noqa: E402
from tests.compat.families import FAMILIES, in_float64, logits, tiny  # noqa: E402

CASES = [
    pytest.param(family, format, marks=[pytest.mark.every_case] * (index % len(FORMATS) != place))
    for index, family in enumerate(FAMILIES)
    for place, format in enumerate(FORMATS)
]


@pytest.mark.parametrize(("family", "format"), CASES)
@torch.no_grad()
def test_a_family_is_quantised_as_it_loads_and_comes_back_from_a_save(family, format, tmp_path):
    (stock := tiny(family)).save_pretrained(tmp_path / "plain")
    model = from_pretrained(tmp_path / "plain", format=format, ignore=[])
    support.assert_same_bits(model, convert(copy.deepcopy(stock), format))
    model.save_pretrained(tmp_path / "saved", max_shard_size="30KB")
    support.assert_same_bits(again := from_pretrained(tmp_path / "saved"), model)
    assert len(support.quantized_weights(again)) >= 2
    assert support.error(logits(again), logits(in_float64(stock, model))) < 1e-5
    try:
        support.opened_by_transformers(tmp_path / "saved", model)
    except AttributeError as error:  # These families' own code initialises a `weight`, which a packed layer lacks.
        assert family in ("gpt_bigcode", "falcon", "mamba2", "nemotron_h") and "no attribute 'weight'" in str(error)
