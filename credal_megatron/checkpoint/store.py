"""A run's folder of checkpoints: atomic saves that overlap training, pruning, and finding the last good one.

A checkpoint gets its final name only after every rank's file is on the disk, and loses it before any
file is deleted. So whenever the job is killed, a folder with such a name is complete.
"""

import json
import logging
import re
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..config import CheckpointConfig
from ..disk import sync, sync_tree
from ..errors import CheckpointError
from .blocks import Shard
from .description import write_run_checksums
from .finding import FOLDER, STEP_PATTERN, UNFINISHED_SUFFIX, parse_step, saved_checkpoints
from .format import Checkpoint, Part, Progress, write_failure, write_manifest
from .manifest import DamagedCheckpoint
from .pruning import delete_unfinished, prune_checkpoint

log = logging.getLogger(__name__)


def open_verified(folder: Path) -> Checkpoint:
    """Every rank calls this. They share the checking, and all come to the same verdict.

    The caller holds a `ReaderLease` if another job can prune the checkpoint.
    """
    problem = None
    try:
        checkpoint = Checkpoint(folder, lease=False)
        checkpoint.verify(dist.get_rank(), dist.get_world_size())
    except DamagedCheckpoint as error:
        problem = str(error)
    problems: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(problems, problem)
    if problem := next(filter(None, problems), None):
        raise DamagedCheckpoint(problem)
    return checkpoint


class CheckpointStore:
    """Every rank calls `latest` and `save` at the same step."""

    def __init__(
        self,
        run: Path,
        config: CheckpointConfig,
        identity: dict[str, Any],
        describe: Callable[[Path], None],
        gather: Callable[[str, str], list[str]],
    ) -> None:
        """
        Args:
            describe: Writes the config and tokenizer into a checkpoint's folder.
            gather: Brings every rank's text of a given name to rank 0. It must not be a collective: it runs
                beside training, so that a save counts even if the next step never ends.
        """
        self._run, self._config, self._identity = run, config, identity
        self._describe, self._gather = describe, gather
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._rank = dist.get_rank()
        self._pruning_lock = threading.Lock()
        self._has_run_checksums = False
        self.saved_step = 0  # of the newest checkpoint, which may be unfinished
        self.is_healthy: Callable[[int], bool] = lambda _step: False  # the newest healthy checkpoint is never pruned

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Damaged ones after it are named and set aside."""
        listing = [saved_checkpoints(self._run)]
        dist.broadcast_object_list(listing)  # a network file system may show each node something else
        checkpoint, damaged = None, {}
        for folder in reversed(listing[0]):
            try:
                checkpoint = open_verified(folder)
                break
            except DamagedCheckpoint as error:
                damaged[folder] = error
        if damaged and checkpoint is None:
            raise CheckpointError(
                f"{damaged[listing[0][-1]]}, and no earlier checkpoint is whole: restore it, or use a new run.dir"
            )
        if self._rank == 0:
            for folder, problem in damaged.items():
                aside = set_aside(folder, "damaged")
                log.warning("%s; it is now in %s, and an earlier checkpoint is used", problem, aside.name)
            for leftover in list((self._run / FOLDER).glob(f"step-*{UNFINISHED_SUFFIX}")):
                if re.fullmatch(STEP_PATTERN, leftover.stem):
                    delete_unfinished(leftover)
        self.saved_step = checkpoint.progress.step if checkpoint else 0
        dist.barrier()
        return checkpoint

    def save(self, shards: Iterable[Shard], progress: Progress) -> None:
        """Does nothing if this step is saved, or being saved."""
        if progress.step == self.saved_step:
            return
        self.finish()
        part = Part.of(shards, self._rank, copy=self._config.overlap)
        self.saved_step = progress.step
        self._pending = self._writer.submit(self._write, part, replace(progress))
        if not self._config.overlap:
            self.finish()

    def save_in_this_thread(self, shards: Iterable[Shard], progress: Progress) -> None:
        """For shards that will not change again. It makes no copy of them, and uses the caller's CUDA stream."""
        self.finish()
        if progress.step != self.saved_step:
            self.saved_step = progress.step
            self._write(Part.of(shards, self._rank, copy=False), progress)

    @property
    def is_saving(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def check(self) -> None:
        """Raise the error of a save that has failed, without waiting for one in progress."""
        if not self.is_saving:
            self.finish()

    def finish(self) -> None:
        """Wait for this rank's part of the save in progress. On rank 0, that includes making it count."""
        if self._pending is not None:
            self._pending.result()  # a failed save raises in every later call too
        self._pending = None

    def prune(self) -> Future[None]:
        """Delete the checkpoints that are no longer needed, after any save in progress. Rank 0 calls this."""
        return self._writer.submit(self._prune)

    def _write(self, part: Part, progress: Progress) -> None:
        folder = self._run / FOLDER / f"step-{progress.step:08d}{UNFINISHED_SUFFIX}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            entries = self._gather(folder.name, json.dumps(part.write(folder)))
            if self._rank == 0:
                self._commit(folder, progress, [json.loads(entry) for entry in entries])
        except OSError as error:
            raise write_failure(folder, error) from error

    def _commit(self, folder: Path, progress: Progress, parts: list[dict[str, Any]]) -> None:
        self._describe(folder)
        write_manifest(folder, progress, self._identity, parts)
        if not self._has_run_checksums:
            write_run_checksums(self._run)
            self._has_run_checksums = True
        sync_tree(folder)
        if (final_directory := folder.with_suffix("")).exists():  # a user's files, left by an earlier pruning
            set_aside(final_directory, "pruned")
        folder.rename(final_directory)
        sync(folder.parent)
        self._prune()

    def _prune(self) -> None:
        with self._pruning_lock:
            directories = saved_checkpoints(self._run)
            last_healthy = find_last_healthy(directories, self.is_healthy)
            for directory in directories[: -self._config.keep or 0]:
                try:
                    if directory != last_healthy:
                        prune_checkpoint(directory)
                except OSError as error:
                    log.warning("Could not delete %s: %s", directory, error)


def find_last_healthy(checkpoint_directories: list[Path], is_healthy: Callable[[int], bool]) -> Path | None:
    return next((path for path in reversed(checkpoint_directories) if is_healthy(parse_step(path))), None)


def set_aside(checkpoint_directory: Path, label: str) -> Path:
    """Rename it to `step-N.LABEL-*`, which is neither resumed from nor pruned."""
    prefix = f"{checkpoint_directory.name}.{label}-"
    return checkpoint_directory.replace(tempfile.mkdtemp(prefix=prefix, dir=checkpoint_directory.parent))
