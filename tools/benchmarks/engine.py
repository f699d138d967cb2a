"""What the benchmarks of a training step share."""

import json

from credal_megatron.arguments import parse_request
from credal_megatron.config import Config, Request
from credal_megatron.quiet import quiet_libraries
from credal_megatron.scaling.settings import settled
from credal_megatron.training import hardware
from credal_megatron.training.job import Job

with quiet_libraries():
    from credal_megatron.mcore.model import start_megatron


def start(name: str, arguments: list[str]) -> tuple[Request, Config, Job]:
    """One rank, with the settings of `credal pretrain`. There is no loss on vacuity unless they ask for one."""
    request = parse_request(name, arguments)
    request.config.objective = request.config.objective.with_default(pretrains_credal=False)
    hardware.configure(request.config)
    config = settled(request, hardware.resolve_precision(request.config.train))[0].on_ranks(1)
    job = Job(config)
    job.start_process_group()
    start_megatron(config)
    return request, config, job


def report(request: Request, figures: dict[str, object]) -> None:
    print(json.dumps(figures) if request.as_json else "\n".join(f"{key}: {x}" for key, x in figures.items()))
