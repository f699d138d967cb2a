"""The sequence classifier against plain torch."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, DynamicCache

from credal_megatron.hf import CredalConfig, CredalForSequenceClassification
from tests.hf.cases import SHAPE, assert_close, padded, plain, randomise, tokens


def classifier(**settings):
    return randomise(CredalForSequenceClassification(CredalConfig(**SHAPE, num_labels=3, **settings)))


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("causal", [True, False])
def test_a_padded_batch(causal, side, gradients):
    model, (rows, ids), labels = classifier(causal=causal), padded((1, 9, 4), side), torch.tensor([2, 0, 1])
    with torch.set_grad_enabled(gradients):
        output = model(ids, (ids > 0).long(), labels=labels, output_vacuity=True)
    logits, vacuities, _ = zip(*(plain(model, row) for row in rows), strict=True)
    logits = torch.stack([x[-1] for x in logits])
    assert_close((output.logits, output.loss), (logits, F.cross_entropy(logits, labels)))
    assert_close([x[..., row > 0] for x, row in zip(output.vacuity, ids, strict=True)], vacuities)


def test_it_loads_only_as_a_classifier(tmp_path):
    model, ids = classifier(), tokens(2, 5)
    model.save_pretrained(tmp_path)
    assert_close(AutoModelForSequenceClassification.from_pretrained(tmp_path)(ids).logits, model(ids).logits)
    with pytest.raises(ValueError, match="AutoModelForSequenceClassification"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_an_encoder_has_no_cache():
    with pytest.raises(ValueError, match="needs a causal model"):
        classifier(causal=False).model(tokens(1, 3), cache=DynamicCache())
