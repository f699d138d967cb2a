"""The commands that estimate and measure how training scales."""

__lazy_modules__ = [
    "credal_megatron.arguments",
    "credal_megatron.scaling.planning.plan",
    "credal_megatron.scaling.profiling.folder",
    "credal_megatron.scaling.profiling.profiler",
]

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from ..arguments import parse_request
from ..errors import ConfigError
from ..scaling import tables
from ..scaling.machines import PRESETS
from ..scaling.planning.plan import make_plan
from ..scaling.profiling.folder import PAGE, check_folder
from ..scaling.profiling.profiler import run_profile
from ..scaling.profiling.sweep import Sweep
from ..scaling.settings import check_model
from ..training.hostfile import read_hostfile
from .parser import Parser

_SETTINGS = "--config FILE and --section.key VALUE are as for `credal pretrain`."


def plan(arguments: Sequence[str]) -> int:
    """List the parallel layouts that fit a cluster, with their memory, communication and step time."""
    parser = _parser("plan", plan.__doc__, "--gpus N --gpu NAME", " A layout setting given as a flag stays as it is.")
    add = parser.add_argument
    add("--gpus", type=int, required=True, metavar="N", help="how many in all")
    add("--gpu", required=True, metavar="NAME", help=f"{', '.join(PRESETS)}, or the --out of `credal profile`")
    add("--node-size", type=int, metavar="N", help="GPUs in a node (default: 8, or as measured)")
    add("--hostfile", default="launch/hostfile", metavar="FILE", help="for the command (default: %(default)s)")
    add("--top", type=int, default=10, metavar="N", help="layouts in the table (default: %(default)s)")
    given, settings = parser.parse_known_args(arguments)

    for option, value in (("--node-size", given.node_size), ("--top", given.top)):
        if value is not None and value < 1:
            raise ConfigError(f"{option} is {value}: it must be above 0")
    made = make_plan(settings, given.gpus, given.gpu, given.node_size, given.hostfile)
    print(json.dumps(made) if given.json else tables.plan_text(made, given.top))
    return 0


def profile(arguments: Sequence[str]) -> int:
    """Measure training over ranks, layouts, ZeRO stages and sequence lengths."""
    parser = _parser("profile", profile.__doc__, "--out DIR", " The data and run.dir are not used.")
    parser.set_defaults(**vars(Sweep()))
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder, or an earlier profile's")
    add("--hostfile", type=Path, metavar="FILE", help="DeepSpeed's list of nodes (default: this machine)")
    add("--ranks", type=int, nargs="+", metavar="N", help="default: 1, 2, 4 and so on, up to the GPUs or cores")
    add(
        "--layouts",
        nargs="+",
        metavar="NAME",
        help="config, data, tensor, pipeline or context (the default is all), or such as tensor=2,pipeline=2",
    )
    add("--scaling", nargs="*", choices=Sweep.scaling, help="default: both")
    add("--zero", type=int, nargs="*", choices=Sweep.zero, help="stages, in the first layout (default: all)")
    add("--lengths", type=int, nargs="*", metavar="N", help="in the first layout (default: the config's, half, twice)")
    add("--steps", type=int, metavar="N", help="for each measurement (default: %(default)s)")
    add("--minutes", type=float, metavar="M", help="after which a point is given up (default: %(default)s)")
    add("--memory-gib", type=float, metavar="G", help="a rank's limit (default: its GPU, or its share of what is free)")
    given, settings = parser.parse_known_args(arguments)
    sweep = Sweep(**{x.name: getattr(given, x.name) for x in fields(Sweep)})

    request, out = parse_request(parser.prog, settings), given.out.expanduser()
    check_model(request)
    check_folder(out, Path(request.config.run.dir).expanduser())
    if given.hostfile:
        read_hostfile(given.hostfile)

    report = run_profile(request, sweep, out, given.hostfile)
    print(json.dumps(report) if given.json else f"{tables.profile_text(report)}\n\n{out / PAGE}")
    return 0


def _parser(name: str, description: str | None, required: str, remark: str) -> Parser:
    usage = f"%(prog)s [--config FILE] [--section.key VALUE]... {required} [options]"
    parser = Parser(f"credal {name}", usage, description, _SETTINGS + remark, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print all the figures as JSON")
    return parser
