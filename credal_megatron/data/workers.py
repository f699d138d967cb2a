"""Work on a stream in batches, on several threads, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

BATCH_CHARS = 1 << 18
MAX_DEFAULT_WORKERS = 32  # one thread reads for all of them


def map_batches[Item, Result](
    work: Callable[[list[Item]], Result],
    items: Iterable[Item],
    chars: Callable[[Item], int],
    workers: int | None = None,
) -> Generator[Result, None, None]:
    """Threads suffice, as tokenizers release the GIL. `Executor.map` would read the whole corpus ahead."""
    workers = workers or min(_cores(), MAX_DEFAULT_WORKERS)
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Result]] = deque()
        for batch in _batched(items, chars):
            pending.append(pool.submit(work, batch))
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _batched[Item](items: Iterable[Item], chars: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += chars(item)
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _cores() -> int:
    """Those that this process may use, which under a scheduler are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
