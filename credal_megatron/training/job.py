"""The ranks as one job: they meet, wait for each other, and fail together.

They share a key-value store before any process group exists. A rank that fails says so there, and a
thread on every other rank then ends it, even while it is stuck in a collective.
"""

import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..config import Config
from ..errors import RunError, UserError, print_error
from .gpus import check_cuda
from .watchdog import Stopwatch, Watchdog

OUT_OF_MEMORY_FIX = "lower train.micro_batch_size, set train.recompute, or split the model further"
_POLL_SECONDS = 0.5
_COLLECTIVE_TIMEOUT_MARGIN = timedelta(minutes=1)  # so that the watchdog reports a hang before gloo or NCCL does
_FAILURE = "failure"


class Job:
    def __init__(self, config: Config, print_result: Callable[[dict[str, Any]], None] = lambda _: None) -> None:
        self._print_result = print_result
        self.rank = int(os.environ.get("RANK", 0))
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.local_size = int(os.environ.get("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self._local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self._timeout = timedelta(minutes=config.run.timeout_minutes)
        self.device = self._choose_device()
        self._over, self._doomed = threading.Event(), threading.Event()
        address = os.environ.get("MASTER_ADDR", "127.0.0.1")
        if (self.size == 1 or address in ("127.0.0.1", "localhost")) and sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self._store = dist.HashStore() if self.size == 1 else self._connect(address)
        self.watchdog = Watchdog(self._store, self.rank, self.size, self._timeout.total_seconds())
        self._poll_count = 0
        if self.rank > 0:
            threading.Thread(target=self._watch_store, name="store watcher", daemon=True).start()
        self._watcher = threading.Thread(target=self._watch, name="watcher", daemon=True)
        self._watcher.start()

    def share(self, name: str, value: str) -> str:
        """Rank 0's value, however long it takes to come: a rank that fails meanwhile ends the wait."""
        if self.rank == 0:
            self._store.set(name, value)
        self._wait(name)
        return self._store.get(name).decode()

    def gather(self, name: str, value: str) -> list[str]:
        """Every rank's value on rank 0, and nothing on the others, which do not wait. Any thread may call it."""
        self._store.set(f"{name}/{self.rank}", value)
        self._arrive(name)
        if self.rank > 0:
            return []
        self._wait(name)
        keys = [f"{name}/{rank}" for rank in range(self.size)]
        values = [self._store.get(key).decode() for key in keys]
        for key in keys:
            self._store.delete_key(key)
        return values

    def exchange_first(self, name: str, value: str | None) -> str | None:
        """Offer `value`, and return the first that any rank has offered, if there is one. It does not wait."""
        if self._doomed.is_set() or self._over.is_set():  # the store is about to close
            return None
        try:
            if value is not None:
                return self._store.compare_set(name, "", value).decode()
            return self._store.get(name).decode() if self._store.check([name]) else None
        except dist.DistError:
            self._doomed.wait()  # the watcher reports it
            return None

    def meet(self, name: str) -> None:
        """Wait for all ranks, however long they take."""
        self._arrive(name)
        self._wait(name)

    @contextmanager
    def run_rank_zero_first(self, name: str) -> Iterator[None]:
        """The other ranks enter the block once rank 0 has left it, however long that takes."""
        if self.rank > 0:
            self._wait(name)
        yield
        if self.rank == 0:
            self._store.set(name, "")

    def check_devices(self) -> None:
        """Ranks on different device types would wait for each other on different backends."""
        check_cuda()
        if (expected := self.share("device", self.device.type)) != self.device.type:
            raise RunError(
                f"this rank uses {self.device.type}, but rank 0 uses {expected}: "
                "check the driver, the torch build and CUDA_VISIBLE_DEVICES on both nodes"
            )
        self.meet("devices")

    def start_process_group(self) -> None:
        # DeepSpeed reads these even when the group is made for it.
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.size), LOCAL_RANK=str(self._local_rank))
        dist.init_process_group(
            "nccl" if self.device.type == "cuda" else "gloo",
            store=dist.PrefixStore("group", self._store.clone()),  # its waits must not block the watcher's connection
            rank=self.rank,
            world_size=self.size,
            timeout=self._timeout + _COLLECTIVE_TIMEOUT_MARGIN,
        )

    def finish(self) -> None:
        self._stop_watching()
        if dist.is_initialized():
            dist.destroy_process_group()
        self._leave_store()

    def exit_now(self, result: dict[str, Any]) -> NoReturn:
        """Exit with 0, from any thread, without waiting for the main thread. Every rank calls this."""
        self._stop_watching()
        self._print_result(result)
        sys.stdout.flush()
        self._leave_store()
        os._exit(0)

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.abort(_describe_error(error))

    def fail(self, report: str, *, names_rank: bool = False) -> None:
        """Print the report, unless this failure only follows from another rank's, and stop the others."""
        if self._doomed.is_set():
            return
        self._over.set()
        signed = f"rank {self.rank} on {socket.gethostname()}: {report}" if self.size > 1 and not names_rank else report
        failure = f"{self._node()} {self.rank}\n{signed}"  # several ranks may have the same report
        try:
            first = self._store.compare_set(_FAILURE, "", failure).decode()
        except dist.DistError:
            first = failure
        if first == failure:
            print_error(signed)
        else:
            self._relay(first)
        if self.size > 1:
            time.sleep(3 * _POLL_SECONDS)  # lets every rank read it before the launcher or the store goes

    def abort(self, report: str, *, names_rank: bool = False) -> NoReturn:
        """Fail and exit, from any thread. A normal exit would wait for threads and collectives that may never end."""
        self.fail(report, names_rank=names_rank)
        sys.stdout.flush()
        os._exit(1)

    def _stop_watching(self) -> None:
        self.meet("done")
        self._over.set()
        self._watcher.join()

    def _leave_store(self) -> None:
        if self.rank > 0:
            with suppress(dist.DistError):  # rank 0 may exit before it has replied
                self._store.add("left", 1)
        deadline = time.monotonic() + 30
        while self.rank == 0 and self._store.add("left", 0) < self.size - 1 and time.monotonic() < deadline:
            time.sleep(0.02)  # the store lives in this process

    def _arrive(self, name: str) -> None:
        if self._store.add(f"{name}/arrived", 1) == self.size:
            self._store.set(name, "")

    def _wait(self, name: str) -> None:
        """The store's own wait has a timeout, and would keep the watcher from the connection."""
        pause, is_main_thread = 0.001, threading.current_thread() is threading.main_thread()
        if is_main_thread:
            self.watchdog.is_waiting_for_store = True
        while self._doomed.is_set() or not self._store.check([name]):  # the store is about to go
            time.sleep(pause := min(2 * pause, _POLL_SECONDS))
        if is_main_thread:
            self.watchdog.is_waiting_for_store = False

    def _watch(self) -> None:
        while not self._over.wait(_POLL_SECONDS):
            self._poll_count += 1
            try:
                if not self._store.check([_FAILURE]):
                    if (hang_report := self.watchdog.check()) and not self._over.is_set():
                        self.abort(hang_report, names_rank=True)
                    continue
                failure = self._store.get(_FAILURE).decode()
            except dist.DistError:
                failure = "\nrank 0 has gone"
            if not self._over.is_set():
                self._relay(failure)
                self._exit_after_peer_failure()

    def _watch_store(self) -> None:
        """The store's server runs in rank 0. If that process is frozen, `_watch` blocks."""
        stopwatch, poll_count = Stopwatch(), 0
        while not self._over.wait(_POLL_SECONDS):
            silent_seconds = stopwatch.advance(reset=poll_count != self._poll_count)
            poll_count = self._poll_count
            if silent_seconds > self._timeout.total_seconds() + 4 * _POLL_SECONDS:
                if self._local_rank == 0 or self.rank == 1:
                    print_error(self.watchdog.describe_timeout("rank 0", "did not respond"))
                self._exit_after_peer_failure()

    def _exit_after_peer_failure(self) -> NoReturn:
        self._doomed.set()
        time.sleep(3 * _POLL_SECONDS)
        os._exit(1)

    def _relay(self, failure: str) -> None:
        """Each node's log gets the cause once."""
        sender, _, report = failure.partition("\n")
        if sender.partition(" ")[0] != self._node() and self._local_rank == 0:
            print_error(report)

    def _node(self) -> str:
        """This node, named by its first rank."""
        return str(self.rank - self._local_rank)

    def _choose_device(self) -> torch.device:
        if not torch.cuda.is_available():
            if "OMP_NUM_THREADS" not in os.environ:
                torch.set_num_threads(max(1, torch.get_num_threads() // self.local_size))
            return torch.device("cpu")
        if self._local_rank >= torch.cuda.device_count():
            raise RunError(
                f"{socket.gethostname()} has {torch.cuda.device_count()} GPU(s): start no more ranks than that"
            )
        torch.cuda.set_device(self._local_rank)
        return torch.device("cuda", self._local_rank)

    def _connect(self, address: str) -> dist.Store:
        port = int(os.environ.get("MASTER_PORT", 29500))
        hosting = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        taken = f"another job is using port {port}: stop it, or pass the launcher a different --master_port"
        try:
            # Left to itself the store listens on every interface, even for a job on one machine.
            listener = (
                socket.create_server(("127.0.0.1", port)).detach() if hosting and address == "127.0.0.1" else None
            )
            store = dist.TCPStore(
                address, port, self.size, hosting, self._timeout, wait_for_workers=False, master_listen_fd=listener
            )
        except (OSError, dist.DistError) as error:
            unreachable = f"cannot reach rank 0 at {address}:{port}: check --master_addr and that its node started"
            raise RunError(taken if hosting else unreachable) from error
        # A rank that finds another job's store must not be able to harm that job.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        prefixed = dist.PrefixStore(f"{self.size}/{attempt}", store)
        if prefixed.add(f"rank/{self.rank}", 1) > 1:
            raise RunError(taken)
        return prefixed


def _describe_error(error: Exception) -> str:
    if isinstance(error, UserError) or (isinstance(error, OSError) and error.errno):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return f"out of GPU memory: {OUT_OF_MEMORY_FIX}"
    return "".join(traceback.format_exception(error)).rstrip()
