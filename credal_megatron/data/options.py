"""A multiple-choice row's options, and which of them its answer can mean."""

from string import ascii_lowercase
from typing import Any, NamedTuple

from ..core.rows import OPTIONS, Fields, find_option_columns, make_conflict_error
from ..core.sets import MAX_OPTIONS
from ..core.values import InvalidFieldError, make_type_error, read_text
from .fields import read_label
from .formats import plain

# Fields that say how the answer is written. The others may hold any of these.
FORMS = {"answer_from_0": "a number from 0", "answer_from_1": "a number from 1", "answer_letter": "a letter"}
FORMS |= {"answer_text": "the option's text"}
PARTLY = "part of a text"  # as 4 is of "4 m". It is never taken, but can make another reading doubtful
HIDDEN = "hidden"  # a -1 that is also an option's text may still mark a hidden answer
_HIDDEN_ANSWERS = ("-1", "-")
_MAX_INDEX_DIGITS = 9
KEYS = (*FORMS, "answer_idx", "answer_index", "answerkey", "answer_key", "answer", "correct_answer", "label", "cop")


class Options(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # the row's own names for them, if it has any


def read_options(fields: Fields, columns: list[str]) -> Options:
    """From the field, or else from `columns`, or else from the columns that are named like options."""
    field, stored = (OPTIONS[0], None) if columns else fields.use_single(OPTIONS)
    columns = columns or find_option_columns(fields.values)
    value = [fields.use_value(name) for name in columns] if stored is None else stored
    labels: Any = []
    if isinstance(value, dict) and "text" in value:
        value, labels = value["text"], value.get("label") or []
    elif isinstance(value, dict):
        value, labels = list(value.values()), list(value)
        if all(x in (0, 1) for x in value) and any(len(str(label)) > 1 for label in labels):
            raise InvalidFieldError(
                "the options are keyed by their text. Give them as a list, and the answer in its own field."
            )
    elif isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        value, labels = [item["text"] for item in value], [item["label"] for item in value if "label" in item]
    if not (isinstance(value, list) and isinstance(labels, list) and len(labels) in (0, len(value))):
        raise make_type_error(stored, field, 'a list such as ["iron", "steam"]')
    texts, names = [read_text(item, "options").strip() for item in value], [plain(str(x)) for x in labels]
    for usual in (list(ascii_lowercase), *([str(first + n) for n in range(MAX_OPTIONS)] for first in (0, 1))):
        if names and sorted(names) == sorted(usual[: len(names)]):  # JSON does not promise an order
            texts, names = [texts[names.index(name)] for name in usual[: len(names)]], usual[: len(names)]
    while texts and not texts[-1]:  # a table has as many columns as its longest row needs
        texts.pop()
    if not all(texts):
        raise InvalidFieldError(
            f"option {texts.index('') + 1} of {len(texts)} is empty. Fill it in, or move the later ones up."
        )
    if len(texts) == 1 or len(texts) > MAX_OPTIONS:
        raise InvalidFieldError(f"{len(texts)} option(s), where a question needs from 2 to {MAX_OPTIONS}. Fix the row.")
    return Options(tuple(texts), tuple(names[: len(texts)]))


def readings(fields: Fields, options: Options) -> dict[str, int]:
    """The option that the answer means in each of the `FORMS` that it can be in. Empty if there is no answer."""
    if not (names := fields.find_filled(KEYS)):
        return {}
    field, text = names[0], fields.use_texts(names[:1])[0].strip()
    indices = _find_option_indices(field, text, options)
    if not indices and read_label(text) not in _HIDDEN_ANSWERS:
        expected = FORMS.get(field, "the number, letter or text")
        raise InvalidFieldError(
            f"the answer {text!r:.40} is not {expected} of any of the {len(options.texts)} options. Fix the row."
        )
    for other_field in names[1:]:
        if indices and (other_indices := _find_option_indices(other_field, str(fields.values[other_field]), options)):
            fields.used.add(other_field)
            if set(indices.values()).isdisjoint(other_indices.values()):
                raise make_conflict_error(field, other_field)
    if indices.keys() == {"answer_text"} and field not in FORMS and read_label(text) in _HIDDEN_ANSWERS:
        indices[HIDDEN] = -1
    return indices


def _find_option_indices(field: str, text: str, options: Options) -> dict[str, int]:
    name = read_label(text) or ""
    letter, texts = plain(name).strip("().:"), options.texts
    letters = options.labels or tuple(ascii_lowercase[: len(texts)])
    found = {"answer_letter": letters.index(letter)} if letter in letters else {}
    if name.isdecimal() and len(name) <= _MAX_INDEX_DIGITS:
        found |= {f"answer_from_{first}": int(name) - first for first in (0, 1) if 0 <= int(name) - first < len(texts)}
    for same in (str, plain, read_label):
        if matches := [n for n, option in enumerate(texts) if same(option) == same(text)]:
            found["answer_text"] = matches[0]
            break
    if found and "answer_text" not in found and (within := [n for n, x in enumerate(texts) if text in x.split()]):
        found[PARTLY] = within[0]
    if field in FORMS:
        found = {field: found[field]} if field in found else {}
    return found
