"""The process that `RemoteNodes` starts on each node over ssh.

The first line of stdin holds the arguments of `LocalRanks` as JSON. Each later line is a signal for the ranks.
End of input means that the launcher has exited, and counts as SIGTERM.
"""

import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterable

from ..errors import UserError, print_error
from .local_ranks import LocalRanks


def run_agent() -> int:
    # Unbuffered, because a thread that is blocked in a buffered reader aborts the interpreter at exit.
    stdin = os.fdopen(0, "rb", buffering=0)
    ranks = LocalRanks(**json.loads(stdin.readline()))
    threading.Thread(target=_forward_signals, args=(stdin, ranks), daemon=True).start()
    try:
        return ranks.wait()
    except UserError as error:
        print_error(f"on {socket.gethostname()}, {error}")
        return 1


def _forward_signals(lines: Iterable[bytes], ranks: LocalRanks) -> None:
    for signal_number in map(int, lines):
        ranks.send_signal(signal_number)
        if signal_number == signal.SIGKILL:  # the cause is on another node, which reports it
            os._exit(1)
    ranks.send_signal(signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(run_agent())
