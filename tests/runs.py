"""Small training runs through the real command line, on deliberately awkward data."""

import json
import os
import signal
import sys
import time

import numpy as np
import torch

from credal_megatron.arguments import parse_request
from credal_megatron.checkpoint.blocks import MOMENTS, WEIGHT
from credal_megatron.checkpoint.description import Description
from credal_megatron.checkpoint.finding import find_checkpoint
from credal_megatron.checkpoint.format import Checkpoint
from credal_megatron.cli import main
from credal_megatron.config import Config
from credal_megatron.data.tokens import write_tokens
from credal_megatron.training.freezing import frozen_weights
from credal_megatron.training.loop import Trainer
from tests.ranks import Ranks, run_ranks

VOCABULARY = 131  # odd, and at two tensor ranks the second has only three real rows
SMALL = {
    "model.layers": 4,
    "model.hidden_size": 32,
    "model.ffn_size": 48,
    "model.vocab_size": VOCABULARY,
    "model.evidence_offset": "query",
    "model.init_std": 0.1,
    "train.steps": 4,
    "train.seq_length": 37,
    "train.global_batch_size": 8,
    "train.micro_batch_size": 1,
    "train.precision": "fp32",
    "train.warmup_steps": 1,
    "train.clip": 0.25,
    # With a tiny epsilon Adam turns the rounding noise in a near-zero gradient into a full step.
    "train.adam_eps": 1e-4,
    "data.holdout": 0.1,
    "run.peak_tflops": 1,
    "run.timeout_minutes": 2,
}


def write_documents(prefix, lengths, vocabulary=VOCABULARY):
    ids = np.random.default_rng(0).zipf(1.3, sum(lengths)) % vocabulary
    write_tokens(prefix, [(ids, np.array(lengths))], vocabulary)
    return prefix


def uneven_documents(prefix):
    """Runs of one-token documents have no labels, so samples range from fully masked to fully real."""
    return write_documents(prefix, [90, *[1] * 110, 3, 20, 2, 61, *[1] * 30, 7] * 4)


class Run:
    command, defaults = "pretrain", SMALL

    def __init__(self, folder, data, **settings):
        """Settings are written section__key."""
        self.folder = folder
        self.settings = self.defaults | {"run.dir": folder, "data.train": data} | _dotted(settings)

    def arguments(self, **changes):
        settings = self.settings | _dotted(changes)
        return [f"--{key}={'null' if x is None else x}" for key, x in settings.items()]

    def config(self):
        return parse_request("test", self.arguments(), self.command == "finetune").config

    def train(self, ranks=1, patch=None, succeed=True, **changes):
        """`patch` is called on each rank first, to put a fault in or to watch."""
        return run_ranks(ranks, _train, [self.command, *self.arguments(**changes)], patch, succeed=succeed)

    def start(self, ranks=1, patch=None, **changes):
        return Ranks(ranks, _train, [self.command, *self.arguments(**changes)], patch)

    def refuses(self, *phrases, ranks=1, **options):
        ended = self.train(ranks, succeed=False, **options)
        assert len(ended.errors) == 1, ended.log
        assert "Traceback" not in ended.log
        assert all(phrase in ended.errors[0] for phrase in phrases), ended.log

    def metrics(self):
        path = self.folder / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def column(self, key):
        return [row[key] for row in self.metrics()]

    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "checkpoints").glob("*"))

    def state(self, kinds=(WEIGHT, *MOMENTS)):
        checkpoint = Checkpoint(find_checkpoint(self.folder))
        frozen = {
            weight.name
            for weight in frozen_weights(Config(model=Description(self.folder).model, train=self.config().train))
        }
        wanted = [(name, kind) for name in checkpoint.names for kind in kinds if kind == WEIGHT or name not in frozen]
        return {key: checkpoint.read(*key) for key in wanted}


class Finetune(Run):
    """The model's settings come from `model__init_from`."""

    command = "finetune"
    defaults = {key: x for key, x in SMALL.items() if not key.startswith("model.")} | {
        "train.seq_length": 96,
        "train.lr": 3e-3,
    }


def assert_identical(run, other):
    assert run.column("step") == other.column("step")
    assert run.column("loss") == other.column("loss")
    torch.testing.assert_close(run.state(), other.state(), rtol=0, atol=0)


def signal_after(step, rank=0):
    """A patch: SIGTERM reaches that rank in the next step, which it never finishes. The others block in collectives."""
    original = Trainer._step

    def run_step(self, batches, progress):
        if progress.step == step and int(os.environ["RANK"]) == rank:
            signal_and_block()
        return original(self, batches, progress)

    Trainer._step = run_step


def signal_and_block():
    """As in a long C call, the main thread runs no Python signal handler."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)


def _dotted(settings):
    return {key.replace("__", "."): value for key, value in settings.items()}


def _train(arguments, patch):
    if patch is not None:
        patch()
    sys.exit(main(arguments))
