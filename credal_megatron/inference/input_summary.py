"""What a command reports about its input: skipped rows by cause, unused columns, and the files themselves."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.formats import listed
from ..data.sources import HUB, find_files
from ..data.tasks import Task

_ROW_TOKEN_COUNT = re.compile(r"\b(its|has) [\d,]+ tokens")


@dataclass
class InputSummary:
    row_count: int = 0
    skipped_counts: Counter[str] = field(default_factory=Counter)  # by cause
    unused_columns: set[str] = field(default_factory=set)
    first_skipped: str | None = None  # the location and the cause; has a path, so it is not written to a report

    def add_row(self, task: Task, skip_cause: str | None) -> None:
        self.row_count += 1
        self.unused_columns.update(task.unused_columns)
        if skip_cause:
            # Without the row's own length, rows that exceed one limit have one cause.
            cause = _ROW_TOKEN_COUNT.sub(r"\1 tokens", skip_cause).replace("has tokens", "has too many tokens")
            self.skipped_counts[cause] += 1
            self.first_skipped = self.first_skipped or f"{task.where}: {skip_cause}"

    def to_fields(self) -> dict[str, Any]:
        """Return the keys that every command's JSON has."""
        return {
            "skipped": self.skipped_counts.total(),
            "skipped_by_cause": dict(self.skipped_counts.most_common()),
            "unused_columns": sorted(self.unused_columns),
        }


def list_local_files(*sources: str) -> list[Path]:
    """Return the input files whose permissions limit those of a command's output."""
    return [Path(file) for source in sources if not source.startswith(HUB) for file in find_files(source)]


def describe_unused_input(fields: dict[str, Any]) -> list[str]:
    """Return a line for each entry of `fields`, which has the keys of `InputSummary.to_fields`."""
    lines = [f"Skipped rows: {count:,} ({cause})" for cause, count in fields["skipped_by_cause"].items()]
    return lines + [f"Unused columns: {listed(fields['unused_columns'])}"] * bool(fields["unused_columns"])
