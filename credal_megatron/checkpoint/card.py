"""An export's README.md. It names no local path and no data, since exports get published."""

import html
import re

import yaml

from ..config import ModelConfig
from ..core.questions import Style
from ..data.prompts import Prompter
from ..data.tasks import task_from_row
from ..data.tokenizer import Tokenizer
from ..errors import escape_control_characters
from .description import Description
from .licenses import get_card_fields

# Characters that can begin markup, a link or a table cell. An underscore inside a word cannot.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]()|~$@:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)

_LOAD = """
## Use

It needs Python 3.12, torch 2.11 and transformers 5.17 or newer. The model's code is the `.py` files in this folder.

```python
from transformers import {auto}, AutoTokenizer

folder = "."  # or wherever this model is
model = {auto}.from_pretrained(folder, trust_remote_code=True)
"""
_ANSWER_EXAMPLE = """tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)

{name} = [{value}]{comment}
for result in model.answer(tokenizer, {name}):
    print("(abstained)" if result["abstained"] else result["answer"], result["uncertainty"])

inputs = {inputs}
"""
_CHAT = _ANSWER_EXAMPLE.format(
    name="chats",
    value='[{"role": "user", "content": "What is the capital of France?"}]',
    comment="",
    inputs='tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")',
)
_TEXT = _ANSWER_EXAMPLE.format(
    name="prompts", value='"The capital of France is"', comment="", inputs='tokenizer(prompts, return_tensors="pt")'
)
_CLASSIFY = _ANSWER_EXAMPLE.format(
    name="texts",
    value='"A text to classify."',
    comment="  # a pair of texts is a tuple",
    inputs='tokenizer(texts, return_tensors="pt")',
)
_CHOOSE = _ANSWER_EXAMPLE.format(
    name="questions",
    value='{"question": "Which of these is a gas?", "options": ["iron", "steam", "sand"]}',
    comment="",
    inputs="model.encode(tokenizer, questions)",
)
_IDS = """
# No tokenizer comes with this model.
inputs = model.dummy_inputs
"""
_VACUITY = "vacuity = model(**inputs, output_vacuity=True).vacuity  # [batch, layers, heads, tokens]\n"
_ANSWER = """
`uncertainty` only ranks answers, unless the result's `calibrated` is true: then `credal calibrate` has left a
`calibration.json` here, and it is the probability of error for inputs like those it was fitted on. Where that file has
a threshold, `answer` abstains above it. `model.generate` and the logits ignore the calibration, and never abstain.
"""
_CHOICE_FORMAT = """\
Each input has a `question`, its `options` and optionally a `context`. `answer` and `encode` build the tokens, with the
options {layout}. A result has each option's `belief`, `plausibility` and `pignistic` probability.
"""
_CREDAL = """
Its attention is credal (arXiv 2510.12137): a key weighs (exp(s) + 1) / α₀, and every head reports a vacuity
U = L / α₀ for every token, near 1 when none of its L keys is evidence.
"""
_LIMITS = """
## Limits

- Vacuity measures how little evidence attention found. It is not a probability of error.
- vLLM and other engines with attention kernels of their own cannot serve this model.
"""


def model_card(about: Description, step: int, tokenizer: Tokenizer | None, errors: dict[str, float] | None) -> str:
    model, origin = about.model, about.origin
    credal = model.attention == "credal"
    kind, task, auto = "language model", "text-generation", "AutoModelForCausalLM"
    example = _IDS if tokenizer is None else _CHAT if tokenizer.chat_template else _TEXT
    if model.classes:
        kind, task, auto, example = "classifier", "text-classification", "AutoModelForSequenceClassification", _CLASSIFY
    if model.choice_head:
        kind, task, auto, example = "multiple-choice model", "multiple-choice", "AutoModelForMultipleChoice", _CHOOSE
    head: dict[str, object] = {"library_name": "transformers", "pipeline_tag": task}
    head |= {"tags": ["credal-attention"]} if credal else {}
    lineage = ""
    if origin:
        head |= get_card_fields(origin) | ({"base_model": origin.hub_name} if origin.hub_name else {})
        base = _escape_markdown(str(origin.hub_name)) if origin.hub_name else "a pretrained model"
        lineage = f" It derives from {base}, whose licence applies."
    facts = {
        "parameters": f"{model.parameter_count():,}",
        "layers, width, heads, KV heads": f"{model.layers}, {model.hidden_size}, {model.heads}, {model.kv_heads}",
        **({"classes": ", ".join(map(_escape_markdown, model.class_names))} if model.classes else {}),
        **({"head": f"`{model.choice_head}`"} if model.choice_head else {}),
        "context": f"{model.context_length:,} tokens",
        "attention": f"credal, evidence offset `{model.offset}`" if credal else "softmax",
        **({"offset's length exponent": f"{model.effective_length_exponent:g}"} if credal else {}),
        **({"heads": "each scaled by its certainty, 1 − U"} if model.head_gating else {}),
        "steps in its last training run": f"{step:,}" if step else "none",
        "largest relative difference from the Megatron model": f"{max(errors.values()):.1e}" if errors else "unchecked",
    }
    return "".join(
        [
            f"---\n{yaml.safe_dump(head)}---\n\n# {f'A credal {kind}' if credal else 'A softmax twin'}\n\n",
            f"{'A decoder' if model.causal else 'A bidirectional encoder'} exported by credal_megatron.{lineage}\n",
            _CREDAL if credal else "",
            "\n| | |\n|---|---|\n",
            *(f"| {key} | {value} |\n" for key, value in facts.items()),
            _LOAD.format(auto=auto),
            example,
            _VACUITY if credal else "",
            "```\n",
            f"{_ANSWER}\n## Prompt format\n\n{_describe_prompt_format(model, tokenizer)}" if tokenizer else "",
            _LIMITS if credal else "",
        ]
    )


def _describe_prompt_format(model: ModelConfig, tokenizer: Tokenizer) -> str:
    """From the code that encodes rows for training, so that the two cannot differ."""
    if model.choice_head:
        is_listed = Style.of(model.choice_head, model.list_options).listed
        return _CHOICE_FORMAT.format(layout="listed by letter" if is_listed else "scored separately")
    backend = tokenizer.backend()

    def format_ids(ids: list[int]) -> str:
        return _format_code_block(backend.decode(ids, skip_special_tokens=False))

    prompter = Prompter(tokenizer)
    if model.classes:
        ids = [*prompter.text("TEXT"), tokenizer.eos_id]
        return f"The tokenizer ends a text, and each text of a pair, with the end-of-text token:\n\n{format_ids(ids)}"

    messages = task_from_row({"question": "QUESTION", "context": "CONTEXT"}, 0, answers=False).messages
    assert messages is not None
    prompt_ids = prompter.prompt([{"role": "user", "content": "PROMPT"}])
    introduction = "`answer` applies the chat template" if tokenizer.chat_template else "There is no chat template"
    return (
        f"{introduction}. The model reads a prompt as:\n\n{format_ids(prompt_ids)}\n"
        f"A question about a passage is the prompt:\n\n{_format_code_block(messages[-1]['content'])}"
    )


def _escape_markdown(text: str) -> str:
    """For a table cell or a sentence."""
    line = escape_control_characters(text).replace("\n", "\\n")
    return html.escape(_MARKDOWN_SYNTAX.sub(r"\\\g<0>", line), quote=False)


def _format_code_block(text: str) -> str:
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
    return f"{fence}text\n{escape_control_characters(text)}\n{fence}\n"
