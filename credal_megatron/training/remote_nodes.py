"""Starting a job's ranks on several nodes over ssh.

DeepSpeed's launcher joins arguments and variables into a command line, which each node's shell expands and `ps` shows.
Here they travel as JSON on ssh's stdin, to `node_agent`.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

from ..errors import ConfigError, RunError
from .remote_environment import collect_remote_variables
from .supervision import supervise_processes

_SSH = ("ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30", "-o", "ServerAliveInterval=60", "--")
_SSH_ERROR_CODE = 255
_INTERPRETER_VARIABLES = ("PYTHONPATH", "LD_LIBRARY_PATH")  # needed before the agent can read its stdin


class RemoteNodes:
    def __init__(
        self, command: Sequence[str], rank_counts: Mapping[str, int], default_port: int, log: IO | None = None
    ) -> None:
        """`command` is a module and its arguments. Output goes to `log`, or to this process's stdout and stderr."""
        check_ssh()
        self._hosts = list(rank_counts)
        variables = collect_remote_variables() | {"WORLD_SIZE": str(sum(rank_counts.values()))}
        variables.setdefault("MASTER_PORT", str(default_port))
        variables["MASTER_ADDR"] = variables.get("MASTER_ADDR") or _query_address(self._hosts[0])
        assignments = [f"{name}={variables[name]}" for name in _INTERPRETER_VARIABLES if name in variables]
        agent_command = shlex.join(["env", *assignments, sys.executable, "-m", f"{__package__}.node_agent"])
        shell_command = f"cd {shlex.quote(os.getcwd())} && exec {agent_command}"
        self.processes: list[subprocess.Popen] = []
        first_rank = 0
        for host, rank_count in rank_counts.items():
            # In a new session, Ctrl-C does not close the connection while the ranks save.
            process = subprocess.Popen(
                [*_SSH, host, shell_command], stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )
            self.processes.append(process)
            arguments = {"command": command, "variables": variables, "first_rank": first_rank, "rank_count": rank_count}
            _send_line(process, json.dumps(arguments))
            first_rank += rank_count

    def send_signal(self, signal_number: int) -> None:
        for process in self.processes:
            _send_line(process, str(int(signal_number)))

    def disconnect(self) -> None:
        """End the ssh clients. Each agent then sends SIGTERM to its ranks."""
        for process in self.processes:
            process.kill()
            process.communicate()

    def wait(self) -> int:
        exit_codes = supervise_processes(self.processes, self.send_signal)
        for host, exit_code in zip(self._hosts, exit_codes, strict=True):
            if exit_code == _SSH_ERROR_CODE:
                raise RunError(f"the ssh connection to {host} failed: check the node, and that it needs no password")
        return 1 if any(exit_codes) else 0


def check_ssh() -> None:
    if not shutil.which("ssh"):
        raise ConfigError("--hostfile starts the ranks over ssh, which is not on PATH: install an ssh client")


def _query_address(host: str) -> str:
    """A hostfile name may be an ssh alias, which other nodes cannot resolve."""
    result = subprocess.run([*_SSH, host, "hostname -I"], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode or not result.stdout.strip():
        raise RunError(
            f"`ssh {host} hostname -I` gave no address ({' '.join(result.stderr.split())}): "
            "set up ssh without a password, or set MASTER_ADDR"
        )
    return result.stdout.strip().splitlines()[-1].split()[0]  # shell startup files may print lines first


def _send_line(process: subprocess.Popen, line: str) -> None:
    assert process.stdin is not None
    with suppress(BrokenPipeError):  # the exit code reports a node that has failed
        data = f"{line}\n".encode()
        while data:  # unbuffered, because signal handlers call this
            data = data[os.write(process.stdin.fileno(), data) :]
