"""`convert(model, fused_loss=True)` on Transformers' causal models."""

import copy
import inspect
import pickle

import pytest
import torch

from tests.compiling import compiled_for

transformers = pytest.importorskip("transformers")
from gemmsmith.compat.transformers import convert  # noqa: E402
from tests.compat.families import IDS, tiny  # noqa: E402

LABELS = IDS.masked_fill(IDS % 5 == 0, -100)


def results_of(model, call=None, **options):
    torch.manual_seed(0)  # For dropout.
    output = (model if call is None else call)(input_ids=IDS, labels=LABELS, use_cache=False, **options)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return output, [output.loss, *torch.autograd.grad(output.loss, trained, materialize_grads=True)]


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "cohere", "granite", "gpt2", "phi", "opt", "gpt_neox", "mixtral"]
)
@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": torch.tensor(7), "shift_labels": LABELS}], ids=len)
def test_the_loss_and_the_gradients_are_the_models_own(family, options):
    stock = tiny(family, torch.float32).train()
    stock.config.logits_scaling, stock.config.output_router_logits = 3.0, family == "mixtral"
    if family == "gemma2":
        stock.config.final_logit_softcapping = 0.25
    if family != "mixtral":
        del stock.config.output_router_logits
    ours = convert(copy.deepcopy(stock), fused_loss=True)
    (output, results), (_, expected) = results_of(ours, **options), results_of(stock, **options)
    assert output.logits is None and "logits" not in output
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)


def test_otherwise_the_model_is_as_it_was():
    stock = tiny("llama", torch.float32)
    ours = convert(convert(copy.deepcopy(stock), fused_loss=True), fused_loss=True)
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    torch.testing.assert_close(ours.train()(IDS).logits, stock(IDS).logits)
    torch.testing.assert_close(ours.eval()(IDS, labels=IDS)[:2], stock(IDS, labels=IDS)[:2])
    assert ours.train()(IDS, labels=IDS, return_dict=False)[1] is None


def test_a_tuple_keeps_the_routers_loss():
    stock = tiny("mixtral", output_router_logits=True).train()
    ours = convert(copy.deepcopy(stock), fused_loss=True)
    output, expected = (model(IDS, labels=IDS, return_dict=False) for model in (ours, stock))
    torch.testing.assert_close(output[:2], expected[:2])
    assert output[2] is None


@pytest.mark.parametrize("again", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_loss(again):
    model = convert(tiny("llama", torch.float32), fused_loss=True).train()
    other = again(model)
    other.lm_head.weight.data.zero_()
    output = other(IDS, labels=IDS)
    assert output.logits is None and output.loss.exp().round() == model.config.vocab_size


@pytest.mark.usefixtures("fresh_dynamo")
def test_it_compiles_whole():
    model = convert(tiny("gemma2", torch.bfloat16), fused_loss=True).train()
    (output, results), (_, eager) = results_of(model, compiled_for(None, model, fullgraph=True)), results_of(model)
    assert output.logits is None
    assert all((ours - one).norm() <= 0.05 * one.norm() for ours, one in zip(results, eager, strict=True))


@pytest.mark.parametrize("order", ["convert first", "adapters first"])
def test_under_the_trainer_with_lora_over_a_quantised_head(tmp_path, order):
    peft, losses = pytest.importorskip("peft"), []
    for fused_loss in (False, True):
        torch.manual_seed(0)
        model = convert(tiny("llama", torch.float32), "int8", fused_loss=fused_loss and order == "convert first")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
        model = convert(model, fused_loss=fused_loss and order != "convert first")
        assert (model.train()(IDS, labels=IDS).logits is None) == fused_loss
        steps = {"max_steps": 2, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 1}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, learning_rate=0.01, **steps)
        rows = [{"input_ids": ids, "labels": labels, "unused": 0} for ids, labels in zip(IDS, LABELS, strict=True)]
        losses.append(transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_a_model_whose_loss_would_change_is_refused_and_left_as_it_was():
    class Penalised(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = self.lm_head(self.model(input_ids)[0])
            return (self.loss_function(logits, labels, 99) + logits.square().mean(),)

    class Clamped(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            return (self.loss_function(self.lm_head(self.model(input_ids)[0]).clamp(max=30), labels, 99),)

    llama = tiny("llama", torch.float32)
    for model in (Penalised(llama.config), Clamped(llama.config), llama.model):
        with pytest.raises(ValueError, match=f"fused_loss=True .*{type(model).__name__}"):
            convert(model, fused_loss=True)
        assert not any(type(module).__module__.startswith("gemmsmith") for module in model.modules())
    with pytest.raises(ValueError, match=r"fused_loss=True .*ignore="):
        convert(llama, "fp8_row", "fp8_row", fused_loss=True)
    convert(llama, fused_loss=True).lm_head.register_forward_hook(lambda *arguments: arguments[-1] * 2)
    with pytest.raises(ValueError, match="would skip what lm_head has"):
        llama.train()(IDS, labels=IDS)
