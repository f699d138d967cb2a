"""A `Request` from YAML files, --section.key flags and the run that is resumed, with each mistake put in one line."""

import argparse
import difflib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, override

import jsonargparse
import yaml

from .config import SOURCE_DEPENDENT_KEYS, Config, Request, Settings, as_list, flatten_settings, get_defaults
from .errors import ConfigError, RunError
from .training.run_record import LEGACY_VALUES, RunRecord, find_checkpoint_config, find_config, has_progress

MAX_NESTING_DEPTH = 32
MAX_NUMBER_LENGTH = 100

_SECTIONS = vars(Config())
_KEYS = list(flatten_settings(Config()))
_INTEGER_NAMES = {x.name for section in _SECTIONS.values() for x in fields(section) if x.type in (int, int | None)}
_LENGTHS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}  # each with the one that it replaces
_SETTING_THE_LENGTH = ("--config", "--train.steps", "--train.epochs")
_DECIMAL_NUMBER = re.compile(r"(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_ANY_NUMBER = re.compile(r"[-+]?(0[box][\da-fA-F_]+|[\d_.]+([eE][-+]?\d+)?)")
_UNKNOWN_KEY = [
    r"unrecognized arguments: --([^\s=]+)",
    r"Group '(.*?)' does not accept option '(.*?)'",
    r"Option '(.*?)' is not accepted",
]


class _YamlError(ConfigError):
    """The message starts with a line number, and `_Parser.parse_path` adds the file name."""


class _Parser(jsonargparse.ArgumentParser):
    @override
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ConfigError(_one_line(message))

    @override
    def parse_path(self, path: str | os.PathLike, *args: Any, **kwargs: Any) -> jsonargparse.Namespace:
        try:
            return super().parse_path(path, *args, **kwargs)
        except _YamlError as error:
            raise ConfigError(f"{path}, {error}") from None
        except UnicodeDecodeError as error:
            raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from error
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None


def _load_yaml(text: str) -> Any:
    _check_limits(text)
    _check_unique_keys(text)
    return _normalize_value(_load_lenient(text))


def _check_limits(text: str) -> None:
    """Checks the event stream, because building the values recurses and converts numbers."""
    anchors: list[str | None] = []  # of the open collections
    anchor_heights: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        assert event.start_mark
        location = f"line {event.start_mark.line + 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.append(event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchors.pop()
        elif isinstance(event, yaml.ScalarEvent):
            _check_number_length(event.value, location)
        depth = len(anchors) + (anchor_heights.get(event.anchor, 0) if isinstance(event, yaml.AliasEvent) else 0)
        if depth > MAX_NESTING_DEPTH:
            raise _YamlError(f"{location}: values are nested deeper than the limit of {MAX_NESTING_DEPTH} levels")
        for index, anchor in enumerate(anchors):
            anchor_heights[anchor] = max(anchor_heights.get(anchor, 0), depth - index)


def _check_number_length(text: str, location: str) -> None:
    if len(text) > MAX_NUMBER_LENGTH and _ANY_NUMBER.fullmatch(text):
        raise _YamlError(f"{location}: a number has {len(text):,} digits, past the limit of {MAX_NUMBER_LENGTH}")


def _check_unique_keys(text: str) -> None:
    """YAML lets a repeated key silently replace the first, and with it a whole section."""
    nodes = [yaml.compose(text, yaml.SafeLoader)]
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            names = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value in names:
                    raise _YamlError(f"line {key.start_mark.line + 1}: the config has {key.value} twice: merge the two")
                names.add(key.value if isinstance(key, yaml.ScalarNode) else None)
            nodes += [value for _, value in node.value if value not in nodes]


def _normalize_value(value: Any, key: str = "") -> Any:
    """Give 1e5 the type of an integer setting, and the weights in [0.7, a, 0.3, b] the type of data.train's items."""
    if isinstance(value, dict):
        return {name: _normalize_value(item, str(name)) for name, item in value.items()}
    if isinstance(value, list) and value and len(value) % 2 == 0:
        is_blend = all(type(x) in (int, float) for x in value[::2]) and all(isinstance(x, str) for x in value[1::2])
        return [str(item) for item in value] if is_blend else value
    if key.rpartition(".")[2] in _INTEGER_NAMES and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


_load_lenient = jsonargparse.get_loader("yaml")
jsonargparse.set_loader("credal_yaml", _load_yaml, (yaml.YAMLError,))


def parse_request(program: str, arguments: Sequence[str], finetune: bool = False, resume: bool = False) -> Request:
    """Later files and flags override earlier ones. With `resume`, all override the settings of the run in run.dir."""
    parser = _build_parser(program, finetune, with_descriptions=bool({"-h", "--help"} & set(arguments)))
    parsed = _parse(parser, _normalize_flags(arguments))
    overrides = _split_blend(_get_settings(parsed))
    inherited: Settings = {}
    automatic: Settings = {}
    if resume:
        run = Path(overrides.get("run.dir") or get_defaults(finetune).run.dir).expanduser()
        inherited, automatic = _read_run_settings(parser, run, overrides)
        if any(Path(str(path)).resolve().parent == run.resolve() for path in parsed.get("config") or []):
            # The run's own config.yaml also has the values that were derived for the previous layout and device.
            flags = {word.partition("=")[0].removeprefix("--") for word in arguments}
            derived_keys = {key for key in automatic.keys() - flags if overrides.get(key) == inherited.get(key)}
            overrides = {key: value for key, value in overrides.items() if key not in derived_keys}
    request = Request(
        finetune,
        overrides,
        inherited | automatic,
        frozenset(automatic),
        as_json=bool(parsed.get("json")),
        hostfile=parsed.get("hostfile"),
        gpu_count=parsed.get("gpus"),
    )
    return _print(request) if parsed.get("print_config") else request


def _build_parser(program: str, finetune: bool, with_descriptions: bool) -> _Parser:
    # Reading the field docstrings parses the source files, which only --help needs.
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=with_descriptions)
    parser = _Parser(
        prog=program,
        print_config=None,
        parser_mode="credal_yaml",
        usage="%(prog)s [--config FILE] [--section.key VALUE]...",
        description="Fine-tune model.init_from, or train a classifier or a multiple-choice model."
        if finetune
        else "Pretrain a language model.",
        epilog="If run.dir holds a run, it is resumed, and keeps every setting that the command does not state.",
    )
    parser.add_argument("--config", action="config", help="A YAML file of settings. It may be repeated.")
    parser.add_argument("--print_config", action="store_true", help="Print the resulting settings, and exit.")
    parser.add_argument("--json", action="store_true", help="Print the last step's metrics as JSON.")
    parser.add_argument("--hostfile", type=str, help="Start ranks over ssh on the nodes that this file lists.")
    parser.add_argument("--gpus", type=int, help="Use only this many of the hostfile's slots.")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher adds it
    for name, section in vars(get_defaults(finetune)).items():
        parser.add_class_arguments(type(section), name, default=asdict(section))
    return parser


def _normalize_flags(arguments: Sequence[str]) -> list[str]:
    """The parser converts a flag's number without calling `_load_yaml`."""
    normalized = []
    for previous, word in pairwise(["", *arguments]):
        flag, separator, value = word.partition("=") if word.startswith("--") else (previous, "", word)
        _check_number_length(value, flag)
        if _DECIMAL_NUMBER.fullmatch(value) and not value.isdigit():
            number = _normalize_value(float(value), flag)
            value = str(number) if isinstance(number, int) else value
        normalized.append(flag + separator + value if word.startswith("--") else value)
    return normalized


def _parse(parser: _Parser, arguments: Sequence[str]) -> jsonargparse.Namespace:
    """Steps and epochs are two ways to say one thing, so the later replaces the other.

    The parser does not tell which came later, so it is stopped before each argument that can set one.
    """
    cuts = [i for i, word in enumerate(arguments) if i and word.partition("=")[0] in _SETTING_THE_LENGTH]
    parsed, chosen = jsonargparse.Namespace(), None
    for start, stop in pairwise([0, *cuts, len(arguments)]):
        parsed = parser.parse_args(list(arguments[start:stop]), parsed, defaults=False)
        given = [key for key, value in parsed.items() if key in _LENGTHS and value is not None]
        if new := [key for key in given if key != chosen]:
            chosen = new[-1]
            parsed[_LENGTHS[chosen]] = None
    return parsed


def _get_settings(parsed: jsonargparse.Namespace) -> Settings:
    settings: Settings = {}
    for name in _SECTIONS:
        section = parsed.get(name, jsonargparse.Namespace())
        if not isinstance(section, jsonargparse.Namespace):
            raise ConfigError(f"{name} is a section: put its settings under it, not {section!r}")
        settings |= {f"{name}.{key}": value for key, value in section.as_dict().items()}
    return settings


def _split_blend(settings: Settings) -> Settings:
    """Megatron's syntax for a blend puts a weight before each source, in a list or in one string."""
    entries = as_list(settings.get("data.train"))
    if len(entries) == 1 and not os.path.exists(entries[0]):
        entries = entries[0].split()
    weights, sources = entries[::2], entries[1::2]
    is_blend = all(_ANY_NUMBER.fullmatch(weight) and not os.path.exists(weight) for weight in weights)
    if not sources or len(weights) != len(sources) or not is_blend:
        return settings
    if settings.get("data.weights") is not None:
        raise ConfigError(f"data.train has the weights {', '.join(weights)}: set data.weights to null")
    with suppress(ValueError):
        return settings | {"data.train": sources, "data.weights": [float(weight) for weight in weights]}
    return settings


def _read_run_settings(parser: _Parser, run: Path, overrides: Settings) -> tuple[Settings, Settings]:
    """The settings in the run's config.yaml, and its automatic ones. Both are empty for a new run."""
    record, config_path = RunRecord.read(run), find_config(run)
    # Before its first step, a run can be replaced by one with another model or other data.
    is_replaced = any(key.startswith(("model.", "data.")) for key in overrides) and not has_progress(run)
    if record is None or config_path is None or is_replaced:
        return {}, {}
    # Only a run that version 0.1.0 last started may lack settings that no checkpoint has either.
    settings = _read_complete_config(parser, run, config_path, allow_missing=record.automatic is None)
    settings = record.resolve_paths(LEGACY_VALUES | settings)
    settings = {"train.epochs": None} | settings | {"run.dir": str(run)}
    if overrides.get("model.attention") == "softmax":  # so that the error names model.attention
        settings.pop("objective.vacuity", None)
    automatic = record.automatic
    if automatic is None:  # version 1 derived this from the rank count, and did not record whether it was stated
        key = "train.global_batch_size"
        automatic = {key: settings[key]} if settings.get("model.choice_head") else {}
    return settings, automatic


def _read_complete_config(parser: _Parser, run: Path, config_path: Path, allow_missing: bool) -> Settings:
    """A setting that `config_path` lacks comes from a checkpoint, since its default could delete checkpoints."""
    settings = _get_settings(parser.parse_path(config_path, defaults=False))
    if any(settings.get(key) for key in _LENGTHS):
        settings = dict.fromkeys(_LENGTHS) | settings
    missing_keys = [key for key in _KEYS if key not in settings]
    if not missing_keys:
        return settings
    checkpoint_path = find_checkpoint_config(run)
    saved_settings = _get_settings(parser.parse_path(checkpoint_path, defaults=False)) if checkpoint_path else {}
    if checkpoint_path or allow_missing:
        missing_keys = [key for key in missing_keys if key in saved_settings]
    # Without a final newline, the last value may be truncated too.
    if missing_keys and not (checkpoint_path and config_path.read_bytes().endswith(b"\n")):
        raise RunError(
            f"{config_path} lacks {missing_keys[0]} ({len(missing_keys)} missing in all), and may be truncated: "
            + (f"replace it with {checkpoint_path}" if checkpoint_path else "restore it, or use a new run.dir")
        )
    return saved_settings | settings


def _print(request: Request) -> NoReturn:
    settings = asdict(request.config)
    if request.config.model.init_from:  # what depends on that model is not known yet
        unknown_keys = {key for key in _KEYS if key.startswith("model.")}
        unknown_keys |= set() if request.finetune else set(SOURCE_DEPENDENT_KEYS)
        for key in unknown_keys - request.settings.keys():
            section, name = key.split(".")
            del settings[section][name]
    print(yaml.safe_dump(settings, sort_keys=False), end="")
    raise SystemExit(0)


def _one_line(message: str) -> str:
    message = " ".join(message.split())
    for pattern in _UNKNOWN_KEY:
        if match := re.search(pattern, message):
            key = ".".join(match.groups())
            guess = difflib.get_close_matches(key, _KEYS, 1)
            return f"unknown setting {key}: " + (f"did you mean {guess[0]}?" if guess else "--help lists them")
    if message.startswith("unrecognized arguments"):
        return f"{message}: a setting takes one value, so write a list as '[a, b]' and quote a glob"
    message = re.sub(r"Problems parsing config:( .*Failed to parse [^:]*:)?", "--config is not valid YAML:", message)
    message = message.replace("Expected config to be a mapping", "--config must hold sections of settings")
    return re.sub(r'^Parser key "(.*?)"', r"\1", message).replace('in "<unicode string>", ', "at ")
