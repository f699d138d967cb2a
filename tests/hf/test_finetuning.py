"""PEFT and the Trainer."""

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, Trainer, TrainingArguments

from tests.hf.cases import assert_close, padded, plain, readings, tiny, tokens


@pytest.mark.parametrize(("targets", "count"), [(["q_proj", "v_proj"], 2), ("all-linear", 7)])
def test_lora_trains_reloads_and_merges(tmp_path, targets, count):
    settings = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, modules_to_save=["evidence_offset"])
    model, ids = get_peft_model(tiny(), settings).train(), tokens(2, 9)
    assert sum("lora_B" in name for name, _ in model.named_parameters()) == 2 * count
    model.gradient_checkpointing_enable()
    output = model(ids, labels=ids, output_vacuity=True)
    (output.loss + output.vacuity.mean()).backward()
    assert all(x.grad.any() for name, x in model.named_parameters() if x.requires_grad and "lora_A" not in name)
    torch.optim.SGD(model.parameters(), 0.5).step()
    model.eval().save_pretrained(tmp_path / "adapter")
    trained = readings(model(ids, output_vacuity=True))
    assert not torch.allclose(trained[1], output.vacuity[0], atol=1e-2)

    reloaded = PeftModel.from_pretrained(tiny(), tmp_path / "adapter")
    generated = reloaded.generate(ids, max_new_tokens=2, output_vacuity=True, return_dict_in_generate=True)
    assert_close(generated.vacuity[0, ..., :9], trained[1])
    reloaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(plain(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), ids[0]), trained)


def pad(examples):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(x["input_ids"]) for x in examples], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


@pytest.mark.parametrize("collate", [pad, DataCollatorWithFlattening()], ids=["padded", "packed"])
def test_a_trainer_step_equals_plain_torch(tmp_path, collate):
    rows, _ = padded((2, 21, 5, 9))

    def loss(model):
        logits = torch.cat([plain(model, row)[0][:-1] for row in rows])
        return F.cross_entropy(logits, torch.cat([row[1:] for row in rows]))

    expected = tiny()
    loss(expected).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()

    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 4}
    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    arguments = TrainingArguments(tmp_path, gradient_checkpointing=True, use_cpu=True, **batches, **step)
    data = [{"input_ids": row.tolist()} for row in rows]
    trainer = Trainer(tiny(), arguments, collate, data, data)
    trainer.train()
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1")
    assert_close(saved.state_dict(), expected.state_dict(), 1e-5)
    assert (tmp_path / "checkpoint-1/modeling_credal.py").exists()

    trainer.model.config.use_cache = True  # a cache must not be taken for a prediction
    prediction = trainer.predict(data)
    assert prediction.predictions.ndim == 3
    assert prediction.metrics["test_loss"] == pytest.approx(loss(expected).item(), rel=1e-4)
    assert trainer.evaluate()["eval_loss"] == prediction.metrics["test_loss"]
