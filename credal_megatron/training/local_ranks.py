"""The rank processes of one node."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from ..errors import RunError
from .stopping import SPAWNED
from .supervision import supervise_processes


class LocalRanks:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str], first_rank: int, rank_count: int) -> None:
        """`command` is a module and its arguments. `variables` are added to the environment."""
        self._first_rank = first_rank
        environment = {**os.environ, **variables, "LOCAL_SIZE": str(rank_count), SPAWNED: "1"}
        self._processes = [
            subprocess.Popen(
                [sys.executable, "-m", *command],
                env=environment | {"RANK": str(first_rank + local_rank), "LOCAL_RANK": str(local_rank)},
            )
            for local_rank in range(rank_count)
        ]

    def send_signal(self, signal_number: int) -> None:
        for process in self._processes:
            process.send_signal(signal_number)

    def wait(self) -> int:
        exit_codes = supervise_processes(self._processes, self.send_signal)
        for rank, exit_code in enumerate(exit_codes, self._first_rank):
            if exit_code < 0:
                signal_name = signal.Signals(-exit_code).name
                raise RunError(f"rank {rank} was ended by {signal_name}: the same command resumes the run")
        return 1 if any(exit_codes) else 0
