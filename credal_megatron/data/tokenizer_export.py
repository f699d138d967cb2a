"""Write a tokenizer for transformers, and check that it reads text there as it does here."""

__lazy_modules__ = ["transformers"]

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers
import transformers

from ..errors import DataError
from .tokenizer_probes import EDGE_CASES

if TYPE_CHECKING:  # tokenizer.py imports this module
    from .tokenizer import Tokenizer

BACKEND_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_DIRECTORY = "additional_chat_templates"
# In an export's tokenizer_config.json, so that a lost template file is detected. transformers saves it again.
TEMPLATE_NAMES_KEY = "credal_chat_templates"


def export_tokenizer(
    tokenizer: "Tokenizer", output_directory: Path, settings: dict[str, Any], suffix: Sequence[int] = ()
) -> None:
    """`settings` are entries of tokenizer_config.json. The ids in `suffix` follow each text."""
    templates = tokenizer.get_templates()
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # uses tokenizer.json as it stands
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": False,
        "pad_token": tokenizer.named_tokens["eos_token"],
        **tokenizer.named_tokens,
        **settings,
        TEMPLATE_NAMES_KEY: sorted(templates),
    }
    if templates:
        config["split_special_tokens"] = False  # or the template's own would be split too
    backend = tokenizer.backend()
    _add_only(backend, tokenizer.prefix, suffix)
    files = {get_template_path(name): source for name, source in templates.items()}
    files[Path(BACKEND_FILE)] = backend.to_str(pretty=True)  # `backend.save` would raise a bare Exception
    files[Path(CONFIG_FILE)] = json.dumps(config, indent=2, sort_keys=True) + "\n"
    for relative_path, text in files.items():
        (output_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / relative_path).write_text(text, encoding="utf-8")
    _verify(tokenizer, output_directory, suffix)


def get_template_path(template_name: str) -> Path:
    """Where transformers looks for the template, relative to the model's directory."""
    if not re.fullmatch(r"[^/\\\0]+", template_name):
        raise ValueError(f"the chat template name {template_name!r} is not a valid file name")
    return Path(TEMPLATE_FILE if template_name == "default" else f"{TEMPLATE_DIRECTORY}/{template_name}.jinja")


def describe_missing_template(directory: str | Path, template_name: str) -> str:
    return (
        f"{directory / get_template_path(template_name)} is missing or empty. Copy or export the model again. If you "
        f"removed the template on purpose, set {TEMPLATE_NAMES_KEY} to [] in {CONFIG_FILE}."
    )


def open_in_transformers(name: str, revision: str | None = None) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def _add_only(backend: tokenizers.Tokenizer, prefix: list[int], suffix: Sequence[int]) -> None:
    if not suffix and backend.encode("a").ids == prefix + backend.encode("a", add_special_tokens=False).ids:
        return
    before, after = ([backend.id_to_token(token) for token in ids] for ids in (prefix, suffix))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *(after or before), "$B", *after],
        special_tokens=[(backend.id_to_token(token), token) for token in dict.fromkeys([*prefix, *suffix])],
    )


def _verify(tokenizer: "Tokenizer", folder: Path, suffix: Sequence[int]) -> None:
    theirs = open_in_transformers(str(folder))
    texts = [*EDGE_CASES, "a literal " + " or".join(tokenizer.named_tokens.values()) + "<0x41>"]
    found = theirs(texts, split_special_tokens=True).input_ids
    for text, ours, ids in zip(texts, tokenizer.encode(texts), found, strict=True):
        if ids != [*tokenizer.prefix, *ours, *suffix]:
            raise DataError(
                f"transformers would encode {text!r} differently from this tokenizer, so it cannot be exported. "
                "Train with a Hugging Face tokenizer, or leave data.tokenizer unset to have one made."
            )
