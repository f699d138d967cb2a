"""One pass of a model over a file's rows, with a progress bar."""

from collections.abc import Callable, Iterable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from transformers import PreTrainedModel

from .export import Encoded, Export
from .options import Running
from .scoring import Outcome, run_rows


def run_pass[T](
    network: PreTrainedModel,
    export: Export,
    rows: Iterable[Encoded],
    count: int,
    running: Running,
    keep: Callable[[Encoded, Outcome], T],
) -> Iterator[T]:
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal, transient=True) as bar:
        task = bar.add_task("", total=count)

        def counted(row: Encoded, outcome: Outcome) -> T:
            bar.advance(task)
            return keep(row, outcome)

        yield from run_rows(network, export, rows, running.decoding, running.batch_size, counted)
