"""An export's small files: what they carry over from the source, and that their loss is reported."""

import json
import os
import re
import resource
import shutil
from contextlib import chdir
from dataclasses import asdict, replace

import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from credal_megatron.checkpoint import tensor_files
from credal_megatron.checkpoint.card import model_card
from credal_megatron.checkpoint.description import Description, describe
from credal_megatron.checkpoint.export import _write_settings, export
from credal_megatron.checkpoint.importing import describe_import, write_import
from credal_megatron.checkpoint.options import Calibrating
from credal_megatron.checkpoint.pretrained import Pretrained
from credal_megatron.errors import UserError
from credal_megatron.inference import load
from credal_megatron.inference.export import Export
from tests.models import TEMPLATE, save_stock

END_OF_TURN = 3
GENERATION_SETTINGS = {
    "stop_strings": ["\n\n"],
    "suppress_tokens": [2, END_OF_TURN],
    "bad_words_ids": [[9, 10], [END_OF_TURN]],
    "sequence_bias": [[[11], -2.0]],
    "min_new_tokens": 2,
    "max_length": 256,
    "top_h": 0.5,
    "pad_token_id": 0,
}


def update_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    source_directory, checkpoint_directory = (tmp_path_factory.mktemp(name) for name in ("source", "checkpoint"))
    save_stock(source_directory, template={"default": TEMPLATE, "tool_use": "Tools " + TEMPLATE}, num_hidden_layers=1)
    update_json(source_directory / "generation_config.json", **GENERATION_SETTINGS, cache_implementation="static")
    update_json(source_directory / "tokenizer_config.json", model_max_length=256)
    source = Pretrained(str(source_directory))
    describe_import(checkpoint_directory, source, source.model)
    write_import(checkpoint_directory, source, source.model, Calibrating())
    return checkpoint_directory


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    export_directory = tmp_path_factory.mktemp("export")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(tensor_files, "FILE_BYTES", 70_000)
        export(checkpoint, export_directory, verify=False)
    return export_directory


@pytest.fixture
def export_copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "export")


def describe_run(directory, checkpoint, **model_settings):
    """The description of a run that started from `checkpoint`."""
    base = Description(checkpoint)
    settings = {"model": asdict(replace(base.model, **model_settings)), "train": {"seq_length": 64}}
    describe(directory, settings, base.tokenizer(), base.origin)
    return Description(directory)


def test_generation_settings_are_carried_over(exported):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(exported), AutoTokenizer.from_pretrained(exported)
    assert GENERATION_SETTINGS.items() <= model.generation_config.to_dict().items()
    assert model.generation_config.eos_token_id == [1, END_OF_TURN]
    assert model.generate(torch.tensor([[5, 7]]), max_new_tokens=2, tokenizer=tokenizer).shape == (1, 4)


def test_a_runs_changes_reach_every_file(checkpoint, tmp_path):
    description = describe_run(tmp_path, checkpoint, context_length=1024)
    _write_settings(tmp_path / "export", description, description.tokenizer(), torch.float32)
    config, generation, tokenizer_config = (
        json.loads((tmp_path / f"export/{prefix}config.json").read_text())
        for prefix in ("", "generation_", "tokenizer_")
    )
    assert config["max_position_embeddings"] == generation["max_length"] == tokenizer_config["model_max_length"] == 1024
    assert config["eos_token_id"] == generation["eos_token_id"] == [1, END_OF_TURN]
    assert (generation["suppress_tokens"], generation["bad_words_ids"]) == ([2], [[9, 10]])


@pytest.mark.parametrize("content", [None, b"", b"\0" * 64], ids=["missing", "empty", "zeroed"])
@pytest.mark.parametrize(
    "name",
    [
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
        "generation_config.json",
        "tokenizer_config.json",
        "tokenizer.json",
        "model.safetensors.index.json",
        "model-00002-of-00002.safetensors",
    ],
)
def test_a_damaged_file_is_named(export_copy, name, content):
    (export_copy / name).unlink()
    if content is not None:
        (export_copy / name).write_bytes(content)
    for open_export in (Export, Pretrained):
        with pytest.raises(UserError, match=re.escape(name)):
            open_export(str(export_copy))


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json", "generation_config.json"])
def test_a_truncated_file_is_named(export_copy, name):
    os.truncate(export_copy / name, 60)
    with pytest.raises(UserError, match=re.escape(name)):
        Export(export_copy)


def test_corrupt_tensor_data_is_named(export_copy):
    path = max(export_copy.glob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    for read_weights in (load, lambda directory: Pretrained(directory).files):
        with pytest.raises(UserError, match=f"{path.name} is corrupt"):
            read_weights(str(export_copy))


def test_a_classifier_saved_by_transformers_gets_the_ids_of_its_tokenizer(exported, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(exported).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(exported)
    tokenizer.save_pretrained(tmp_path)
    classifier = Export(tmp_path)
    assert classifier.encode(classifier.task({"text": "a class"}, 0)).ids == tokenizer("a class").input_ids


def test_a_format_1_export_that_lost_its_template_is_refused(export_copy):
    config_path = export_copy / "tokenizer_config.json"
    config_path.write_text(config_path.read_text().replace("credal_chat_templates", "unused"))
    (export_copy / "README.md").write_text("inputs = tokenizer.apply_chat_template(messages, ...)")
    Export(export_copy)
    (export_copy / "chat_template.jinja").unlink()
    with pytest.raises(UserError, match=r"chat_template\.jinja is missing"):
        Export(export_copy)


def test_a_stale_tensor_in_an_export_is_refused(export_copy):
    first_shard, *_, last_shard = sorted(export_copy.glob("*.safetensors"))
    save_file(load_file(last_shard) | load_file(first_shard), last_shard)
    with pytest.raises(UserError, match=last_shard.name):
        Export(export_copy)


@pytest.mark.parametrize("save_jinja_files", [False, True])
def test_a_resaved_export_gives_the_same_prompt(exported, tmp_path, save_jinja_files):
    AutoModelForCausalLM.from_pretrained(exported).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(exported).save_pretrained(tmp_path, save_jinja_files=save_jinja_files)
    expected, actual = Export(exported), Export(tmp_path)
    assert actual.encode_prompt("Why?", None, False) == expected.encode_prompt("Why?", None, False)
    assert actual.tokenizer.named_templates == expected.tokenizer.named_templates != {}
    assert (actual.tokenizer.prefix, actual.tokenizer.fingerprint) == ([0], expected.tokenizer.fingerprint)


def test_an_output_directory_that_a_run_may_prune_is_refused(checkpoint, tmp_path):
    step_directory = shutil.copytree(checkpoint, tmp_path / "run/checkpoints/step-00000001")
    (tmp_path / "link").symlink_to(step_directory)
    for path in (step_directory / "a/b", step_directory.with_name("step-00000002"), tmp_path / "link/a"):
        with pytest.raises(UserError, match="is inside"):
            export(checkpoint, path, verify=False)
        assert not path.exists()
    export(checkpoint, tmp_path / "checkpoints/model", verify=False)


def test_a_failed_write_is_a_user_error(checkpoint, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(UserError, match="Cannot write"):
            export(checkpoint, tmp_path / "export", verify=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / "export").exists()


def test_a_private_checkpoint_gives_a_private_export(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "private").chmod(0o700)
    export(tmp_path / "private", tmp_path / "export", verify=False)
    assert not (tmp_path / "export/model.safetensors").stat().st_mode & 0o077


def test_the_card_calls_answer_and_states_the_prompt_format(exported):
    card = (exported / "README.md").read_text()
    example, prompt_format, *_ = (token.content for token in MarkdownIt().parse(card) if token.type == "fence")
    variables = {}
    with chdir(exported):
        exec(example.replace(", trust_remote_code=True", ""), variables)
    assert variables["result"]["abstained"] is False
    messages = [{"role": "user", "content": "PROMPT"}]
    expected = variables["tokenizer"].apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert prompt_format == expected + "\n"


def test_labels_are_text_in_the_card(checkpoint, tmp_path):
    labels = ["<img src=x>", "![a](http://b)", "a|b\\|c", "`x` *y* _z_ &amp;", "not_spam", "a\n# b\x1b"]
    description = describe_run(tmp_path, checkpoint, classes=labels)
    card = model_card(description, 1, description.tokenizer(), None)
    [cell] = [token for token in MarkdownIt().enable("table").parse(card) if "not_spam" in token.content]
    assert [(child.type, child.content) for child in cell.children] == [
        ("text", ", ".join([*labels[:-1], "a\\n# b\\x1b"]))
    ]
