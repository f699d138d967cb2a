"""The rows of the embedding and the output layer: initializing appended ones, and finding untrained ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .blocks import WEIGHT, Placement, Shard
from .format import Checkpoint

_CHUNK_ELEMENTS = 2**24
# Untrained rows get the same gradient, and converge. This is relative to a row's RMS distance from the mean row.
# The end-of-turn token is at 0.02 from its nearest row in SmolLM2-135M, and at 0.19 in SmolLM2-135M-Instruct.
_DUPLICATE_DISTANCE = 0.07


@dataclass(frozen=True)
class TokenRows:
    """A matrix in a checkpoint that has a row for each token. It is read in chunks."""

    checkpoint: Checkpoint
    name: str
    row_count: int
    width: int

    def fill_grown_shard(self, shard: Shard) -> None:
        """Appended rows are the mean row, so no new token is more likely than 1 / `row_count` at any position."""
        mean = self._compute_mean()
        for box, values in shard.blocks(WEIGHT):  # the placement is one long row
            if box.right > self.row_count * self.width:
                start = max(box.left, self.row_count * self.width)
                values[0, start - box.left :] = mean[torch.arange(start, box.right) % self.width]
        stored_placement = replace(shard.placement, shape=(self.row_count, self.width))
        self.checkpoint.fill([replace(shard, placement=stored_placement)], (WEIGHT,))

    def find_duplicates(self, token_ids: Sequence[int]) -> list[int]:
        """Those of `token_ids` whose row is nearly equal to another row."""
        if not token_ids:
            return []
        mean = self._compute_mean()
        rows = torch.cat([self._read_rows(token_id, token_id + 1) for token_id in token_ids]) - mean
        nearest_distances, squared_sum = torch.full((len(rows), 2), torch.inf), 0.0
        for chunk in self._read_chunks():
            squared_sum += float(chunk.sub_(mean).square().sum())
            distances = torch.cat([nearest_distances, torch.cdist(rows, chunk)], 1)
            nearest_distances = distances.topk(2, largest=False).values  # the first is to the row itself
        is_duplicate = nearest_distances[:, 1] < _DUPLICATE_DISTANCE * (squared_sum / self.row_count) ** 0.5
        return torch.tensor(token_ids)[is_duplicate].tolist()

    def _compute_mean(self) -> Tensor:
        sums = [chunk.sum(0, dtype=torch.float64) for chunk in self._read_chunks()]
        return (torch.stack(sums).sum(0) / self.row_count).float()

    def _read_chunks(self) -> Iterator[Tensor]:
        step = _CHUNK_ELEMENTS // self.width
        for start in range(0, self.row_count, step):
            yield self._read_rows(start, min(start + step, self.row_count))

    def _read_rows(self, start: int, stop: int) -> Tensor:
        rows = torch.empty(stop - start, self.width)
        shape = (self.row_count, self.width)
        placement = Placement(self.name, shape, 1, 0, self.row_count * self.width, split=False, copy=False)
        self.checkpoint.fill([Shard(placement, start * self.width, {WEIGHT: rows.view(-1)})], (WEIGHT,))
        return rows
