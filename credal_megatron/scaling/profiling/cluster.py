"""The machines of a sweep, and the launchers on them."""

import ipaddress
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from ...config import Config
from ...errors import ConfigError
from ...training import hardware
from ...training.gpus import check_cuda
from ...training.hostfile import assign_ranks, read_hostfile
from ...training.launch import free_port
from ...training.remote_nodes import RemoteNodes, check_ssh
from .tasks import VISIBLE


class Cluster:
    """The nodes of a hostfile are taken to be like this machine."""

    def __init__(self, hostfile: Path | None) -> None:
        check_cuda()
        self.gpus, self.cores = torch.cuda.device_count(), len(os.sched_getaffinity(0))
        self._hostfile = hostfile
        self.slots = read_hostfile(hostfile) if hostfile else {socket.gethostname(): self.gpus or self.cores}
        self.devices = sum(self.slots.values())
        self._is_remote = bool(hostfile) and not all(map(_is_loopback, self.slots))
        if self._is_remote:
            check_ssh()
        self.visible = None if self._is_remote else os.environ.get(VISIBLE)

    def check(self, config: Config, ranks: int) -> None:
        """Ranks can share a core, but not a GPU."""
        if self._hostfile and ranks > self.devices:
            raise ConfigError(f"{ranks} ranks outnumber the {self.devices} slot(s) in {self._hostfile}")
        together = self.together(ranks)
        if 0 < self.gpus < together:
            raise ConfigError(f"{together} ranks outnumber the {self.gpus} GPU(s) of a machine")
        hardware.check_memory(config, ranks, together)

    def together(self, ranks: int) -> int:
        """The most ranks that one machine gets."""
        nodes = self.nodes(ranks)
        return ranks if all(map(_is_loopback, nodes)) else max(nodes.values())

    def is_oversubscribed(self, ranks: int) -> bool:
        return not self.gpus and self.together(ranks) > self.cores

    def nodes(self, ranks: int) -> dict[str, int]:
        """Each is filled before the next is used."""
        if not self._hostfile:
            return dict.fromkeys(self.slots, ranks)
        return assign_ranks(self.slots, ranks)

    def launchers(self, ranks: int) -> list[list[str]]:
        """The options of each DeepSpeed launcher to start, for nodes that are all on this machine."""
        if not self._hostfile:  # with none named, DeepSpeed would look for one of its own
            return [["--hostfile", os.devnull, "--num_gpus", str(ranks)]]
        nodes = self.nodes(ranks)
        include = "@".join(f"{host}:{','.join(map(str, range(count)))}" for host, count in nodes.items())
        options = ["--hostfile", str(self._hostfile), "--include", include]
        return [[*options, "--no_ssh", "--master_addr", "127.0.0.1", "--node_rank", str(i)] for i in range(len(nodes))]

    @contextmanager
    def launched(self, ranks: int, command: Sequence[str], log: Path) -> Iterator[list[subprocess.Popen]]:
        """`command` is a module and its arguments. Nothing started on this machine outlives the block."""
        if self._is_remote:
            with log.open("wb") as file:
                remote_nodes = RemoteNodes(command, self.nodes(ranks), free_port(), file)
            try:
                yield remote_nodes.processes
            finally:
                remote_nodes.disconnect()
            return
        start = [sys.executable, "-m", "deepspeed.launcher.runner", "--quiet", "--master_port", str(free_port())]
        processes: list[subprocess.Popen] = []
        try:
            with log.open("wb") as file:
                for options in self.launchers(ranks):
                    process = subprocess.Popen(
                        [*start, *options, "--no_local_rank", "--module", *command],
                        stdin=subprocess.DEVNULL,
                        stdout=file,
                        stderr=file,
                        start_new_session=True,
                    )
                    processes.append(process)
            yield processes
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
