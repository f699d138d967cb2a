"""Under transformers' Trainer, a step does not depend on how its rows are split into batches."""

import pytest
import torch
import transformers

from credal_megatron.hf import CredalConfig, CredalForMultipleChoice, CredalForSequenceClassification

ROW_COUNT = 7  # so that the last batch is smaller


@pytest.mark.parametrize(
    ("settings", "create_labels"),
    [
        ({"num_labels": 3}, lambda index: -100 if index >= 6 else index % 3),
        ({"num_labels": 1}, float),
        ({"num_labels": 2}, lambda index: [float(index % 2), 1.0]),
        ({"choice_head": "random_set"}, lambda index: index % 2),
        ({"choice_head": "published"}, lambda index: index % 2),
    ],
    ids=["classes", "regression", "multiple labels", "random_set", "published"],
)
def test_accumulation_changes_neither_loss_nor_gradient(tmp_path, settings, create_labels):
    torch.manual_seed(0)
    config = CredalConfig(
        vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4}, **settings,
    )  # fmt: skip
    model = (CredalForMultipleChoice if config.choice_head else CredalForSequenceClassification)(config)
    options = {"option_ids": [0, 0, 0, 1, 0, 2]} if config.choice_head else {}
    rows = [{"input_ids": torch.randint(50, (6,)), "labels": create_labels(i), **options} for i in range(ROW_COUNT)]
    expected_loss = model(**transformers.default_data_collator(rows)).loss
    expected_loss.backward()
    expected_norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters() if x.grad is not None])
    model.zero_grad()

    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, max_steps=1, logging_steps=1,
        train_sampling_strategy="sequential", use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    metrics = trainer.state.log_history[0]
    assert float(metrics["loss"]) == pytest.approx(expected_loss.item(), rel=1e-3)
    assert float(metrics["grad_norm"]) == pytest.approx(expected_norm.item(), rel=1e-3)
