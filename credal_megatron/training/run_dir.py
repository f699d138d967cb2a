"""The run directory: one job at a time, and only ever the run that began in it."""

import fcntl
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from ..checkpoint.description import CONFIG, ORIGIN, TOKENIZER, Origin, describe, model_identity
from ..config import Config, Settings, as_list, flatten_settings
from ..data.checksums import record_checksums
from ..data.corpus import Corpus
from ..data.examples import Examples
from ..disk import write_whole
from ..errors import RunError
from .lease import acquire_lease
from .run_record import LEGACY_VALUES, RECORD, RunRecord, find_config, has_progress, resolve_real_path
from .stopping import STOP_FILE

log = logging.getLogger(__name__)
DATA_REPORT = "data_report.json"
_HARMLESS = r"^\.|^log\b|\.(log|out|err)$"
_DIGEST_KEYS = ("tokenizer", "data.train", "data.validation")
_LOCK = ".lock"
_LOCK_WAIT_SECONDS = 5  # for a job that was just told to stop


def identity(config: Config, corpus: Corpus | Examples | None = None) -> dict[str, Any]:
    """What a resumed run must keep. Without the corpus, as much of it as is known."""
    # These settings give the saved position in the data its meaning.
    order = {
        "run.seed": config.run.seed,
        "train.seq_length": config.train.seq_length,
        "data.weights": config.data.weights,
        "data.holdout": 0 if config.data.validation else config.data.holdout,
        "data.share_prefixes": config.data.share_prefixes,
        "data.train_on_validation_rows": config.data.train_on_validation_rows,
        "data.add_bos": config.data.add_bos,
    }
    contents = corpus and {
        "tokenizer": corpus.tokenizer and corpus.tokenizer.fingerprint,
        "data.train": [file.fingerprint for file in corpus.train],
    }
    if contents and isinstance(corpus, Examples) and not config.data.train_on_validation_rows:
        contents["data.validation"] = corpus.get_excluded_validation_digest()  # those rows are not trained on
    # A frozen weight is saved without Adam's moments.
    return (contents or {}) | model_identity(config.model) | order | {"train.freeze": as_list(config.train.freeze)}


def complete_identity(stored: dict[str, Any]) -> dict[str, Any]:
    """A setting that a stored identity does not name is newer than it."""
    return identity(Config()) | LEGACY_VALUES | stored


def first_difference(stored: dict[str, Any], wanted: dict[str, Any]) -> str | None:
    stored = complete_identity(stored)
    for key, value in wanted.items():
        if key in stored and stored[key] != value:
            return f"a different {key}" if key in _DIGEST_KEYS else f"{key} {stored[key]}, not {value}"
    return None


class RunDirectory:
    """Rank 0 makes one, and holds its lock until the process ends."""

    def __init__(self, path: Path, on_lost: Callable[[str], None]) -> None:
        """`on_lost` is called with an error message if another job takes over the directory."""
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._read_record()  # before the lock, whose file would litter someone else's folder
            self._lock()
            self.job_id = acquire_lease(path, on_lost)
            if not (path / RECORD).exists():
                RunRecord().write(path)
            if os.environ.get("SLURM_RESTART_COUNT", "0") == "0":  # nobody asked a requeued job to start
                (path / STOP_FILE).unlink(missing_ok=True)  # it was meant for an earlier job
        except OSError as error:
            raise RunError(
                f"cannot use run.dir {path} ({error.strerror}): name a folder that you can write to"
            ) from error

    def check(self, config: Config, corpus: Corpus | Examples | None = None) -> None:
        if not has_progress(self.path):
            return
        record = self._read_record()
        stored, wanted = record.identity, identity(config, corpus)
        init_from = config.model.init_from
        if init_from is not None and not record.has_init_from(init_from):  # or the old run would ignore it
            stored["model.init_from"], wanted["model.init_from"] = record.init_from, init_from
        if config.data.validation and stored.get("data.holdout"):
            raise RunError(
                f"the run in {self.path} validates on a holdout of data.train, and data.validation would add that to "
                "its training samples: leave out data.validation to resume it (`credal evaluate` scores an export on "
                "other data), or use a new run.dir (model.init_from can start that from this run's weights)"
            )
        if difference := first_difference(stored, wanted):
            raise RunError(
                f"the run in {self.path} has {difference}: leave that setting out to resume it, or use a "
                "new run.dir (model.init_from can start that from this run's weights)"
            )

    def begin(
        self, config: Config, automatic: Settings, corpus: Corpus | Examples, origin: Origin | None, step: int
    ) -> None:
        """`automatic` is `Request.automatic`."""
        record = self._read_record()
        if not has_progress(self.path):  # an earlier start that never took a step may have had another
            shutil.rmtree(self.path / TOKENIZER, ignore_errors=True)
            (self.path / ORIGIN).unlink(missing_ok=True)
        elif config_path := find_config(self.path):
            self._log_changes(config_path, config, automatic)
        init_from = config.model.init_from
        if step == 0:
            resolved_path = init_from and resolve_real_path(init_from)
            record = RunRecord(identity(config, corpus), init_from, resolved_init_from=resolved_path)
        record.init_from = init_from or record.init_from  # as config.yaml spells it, for the next resume
        replace(record, automatic=automatic, working_directory=os.getcwd()).write(self.path)
        describe(self.path, asdict(config), corpus.tokenizer, origin)
        if isinstance(corpus, Examples):
            write_whole(self.path / DATA_REPORT, json.dumps(corpus.report, indent=2))
        else:
            record_checksums(self.path, corpus.train, resumed=has_progress(self.path))

    def _log_changes(self, config_path: Path, config: Config, automatic: Settings) -> None:
        if config_path.parent != self.path:
            log.warning("%s is missing or truncated: the settings are from %s", self.path / CONFIG, config_path)
        previous = yaml.safe_load(config_path.read_bytes()) or {}
        for name, value in flatten_settings(config).items():
            section, key = name.split(".")
            previous_value = (previous.get(section) or {}).get(key, value)
            if previous_value != value and name not in (*automatic, "run.dir"):
                log.info("%s was %s and is now %s", name, previous_value, value)

    def _read_record(self) -> RunRecord:
        """Empty for a new directory, which may already hold the job's own log."""
        names = sorted(entry.name for entry in self.path.iterdir() if not re.search(_HARMLESS, entry.name))
        record = RunRecord.read(self.path) if names else RunRecord()
        if record is None:
            raise RunError(
                f"run.dir {self.path} holds other files ({names[0]}) and no {RECORD} of ours: "
                "name a new or empty folder"
            )
        return record

    def _lock(self) -> None:
        descriptor = os.open(self.path / _LOCK, os.O_WRONLY | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            try:
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise RunError(f"another job is using {self.path}: stop it, or use a different run.dir") from None
                time.sleep(0.1)
