"""A plan: the layouts that fit, and the command for the best."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ...arguments import parse_request
from ...config import Config, Request
from ...errors import ConfigError
from ...training.hostfile import read_hostfile
from ..machines import Machine, find_machine
from ..settings import LAYOUT, check_ranks, get_explicit_precision, setting, settled
from .estimate import Estimate, usable_gib
from .search import search

_SCRIPT = "launch/pretrain.sh"


def make_plan(arguments: Sequence[str], ranks: int, gpu: str, node_size: int | None, hostfile: str) -> dict[str, Any]:
    """`arguments` are those of `credal pretrain`. A layout setting that is a flag among them stays as it is."""
    check_ranks("--gpus", ranks)
    fixed = [name for name in LAYOUT if any(word.partition("=")[0] == f"--{name}" for word in arguments)]
    request, has_own_layout = _request(arguments, fixed)
    machine = find_machine(gpu, get_explicit_precision(request.config))
    machine = replace(machine, node_size=node_size or machine.node_size)
    if ranks > machine.node_size and ranks % machine.node_size:
        raise ConfigError(f"--gpus {ranks:,} is not whole nodes of {machine.node_size}: change it, or --node-size")
    config, notes = settled(request, machine.precision)
    found = search(config, ranks, machine, fixed)
    best = found[0].stages[0].config
    configured = None
    with suppress(ConfigError):
        configured = Estimate.of(config.on_ranks(ranks), ranks, machine).figures() if has_own_layout else None
    chosen = [name for name in LAYOUT if name not in fixed]
    if not request.config.train.precision and machine.precision != ("bf16" if machine.is_gpu else "fp32"):
        chosen.append("train.precision")
    flags = [word for name in chosen for word in (f"--{name}", str(setting(best, name)).lower())]
    if ranks > machine.node_size:
        notes += _launch_doubts(ranks // machine.node_size, hostfile)
    return {
        "parameters": config.model.parameter_count(),
        "gpus": ranks,
        "machine": asdict(machine),
        "usable_memory_gib": usable_gib(machine),
        "layouts": [estimate.figures() for estimate in found],
        "configured": configured,
        "command": shlex.join([*_launcher(ranks, machine, hostfile), *arguments, *flags]),
        "notes": notes + _doubts(best, ranks, machine),
    }


def _request(arguments: Sequence[str], fixed: Sequence[str]) -> tuple[Request, bool]:
    """Also whether it has the config file's layout, which is dropped if it does not go with the flags."""
    with suppress(ConfigError):
        return parse_request("credal plan", arguments), True
    plain = {"tensor": 1, "pipeline": 1, "interleave": 1, "zero": 1}
    flags = [f"--parallel.{key}={x}" for key, x in plain.items() if f"parallel.{key}" not in fixed]
    if "parallel.interleave" in fixed and "parallel.pipeline" not in fixed:
        with suppress(ConfigError):
            return parse_request("credal plan", [*arguments, *flags, "--parallel.pipeline=2"]), False
    return parse_request("credal plan", [*arguments, *flags]), False


def _launcher(ranks: int, machine: Machine, hostfile: str) -> list[str]:
    if ranks > machine.node_size:  # DeepSpeed's launcher would let each node's shell expand the arguments
        return ["credal", "pretrain", "--hostfile", hostfile, "--gpus", str(ranks)]
    # An installed package has no launch folder.
    what = [_SCRIPT] if Path(_SCRIPT).is_file() else ["--no_local_rank", "--module", "credal_megatron", "pretrain"]
    return ["deepspeed", "--num_gpus", str(ranks), *what]


def _launch_doubts(nodes: int, hostfile: str) -> list[str]:
    listed = 0
    with suppress(ConfigError):
        listed = len(read_hostfile(Path(hostfile)))
    return [f"List {nodes:,} nodes in {hostfile}, which has {listed:,}."] if listed < nodes else []


def _doubts(best: Config, ranks: int, machine: Machine) -> list[str]:
    doubts = {
        "Frozen weights are counted as trained, so the run will need less.": bool(best.train.freeze),
        "The memory and time of offloading have not been checked on a GPU.": best.parallel.offload and machine.is_gpu,
        "ZeRO-3 over many nodes has been seen to run far slower than estimated: profile it beside --parallel.zero 1.": (
            best.parallel.zero == 3 and ranks > machine.node_size
        ),
    }
    return [doubt for doubt, applies in doubts.items() if applies]
