"""This rank's micro-batches for a step."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from megatron.core import parallel_state
from torch import Tensor

from ..config import Config
from ..data.packing import Packed, pack
from ..data.sampling import Sample, Samples
from ..mcore.branches import Branches
from ..mcore.context import local_part
from ..mcore.options import Questions
from ..mcore.output import scored_places
from ..sizes import packed_length


class MicroBatch(NamedTuple):
    """Packed samples, as `LanguageModel` takes them. All but `bounds` are this context rank's part."""

    tokens: Tensor
    positions: Tensor
    bounds: Tensor
    labels: Tensor
    real: Tensor  # neither padding nor a document's last token; a prompt's tokens are real and have no label
    verdicts: Tensor
    branches: Branches | None
    scored: Tensor | None
    questions: Questions | None  # for a multiple-choice model

    def to(self, device: torch.device) -> "MicroBatch":
        # The others are read on the host.
        used = ("tokens", "positions", "labels", "verdicts", "branches", "scored", "questions")
        present = {name: x for name in used if (x := getattr(self, name)) is not None}
        return self._replace(**{name: x.to(device, non_blocking=True) for name, x in present.items()})


class Batches:
    def __init__(self, samples: Samples, config: Config) -> None:
        train, parallel = config.train, config.parallel
        assert train.micro_batch_size is not None
        assert config.model.vocab_size is not None
        self._samples, self._vocab_size = samples, config.model.vocab_size
        self._global_size, self._micro_size = train.global_batch_size, train.micro_batch_size
        self._data = parallel_state.get_data_parallel_group()
        self._context = parallel_state.get_context_parallel_group()
        self._group = parallel.micro_batch_group
        self.length = packed_length(config)
        self._chunks = self._own(torch.arange(self.length)).chunk(2 if parallel.context > 1 else 1)
        self._asks = config.model.choice_head is not None

    def training(self, first: int) -> Iterator[list[MicroBatch]]:
        """Global batches from sample `first` on, each read while the one before it trains."""

        def read(start: int) -> list[MicroBatch]:
            own = range(start, start + self._global_size)[self._data.rank() :: self._data.size()]
            return self._pack([self._samples.train[i] for i in own], len(own) // self._micro_size)

        with ThreadPoolExecutor(1, "data") as reader:
            batch = reader.submit(read, first)
            while True:
                first += self._global_size
                ready, batch = batch, reader.submit(read, first)
                yield ready.result()

    def validation(self) -> list[MicroBatch]:
        """Every validation sample once. All ranks run as many micro-batches, the last ones padded."""
        samples = self._samples.validation
        count = self._group * -(-len(samples) // (self._data.size() * self._micro_size * self._group))
        return self._pack(samples[self._data.rank() :: self._data.size()], count)

    def _pack(self, samples: Sequence[Sample], count: int) -> list[MicroBatch]:
        batches = []
        for i in range(count):
            packed = pack(samples[i * self._micro_size : (i + 1) * self._micro_size], self.length, self._vocab_size)
            tokens, positions, labels, real, verdicts = (
                self._own(torch.from_numpy(x))
                for x in (packed.tokens, packed.positions, packed.labels, packed.real, packed.verdicts)
            )
            bounds, branches = (
                torch.from_numpy(packed.bounds),
                Branches.of(torch.from_numpy(packed.branches), self._chunks),
            )
            scored = scored_places(labels >= 0)
            questions = self._questions(packed) if self._asks else None
            batches.append(MicroBatch(tokens, positions, bounds, labels, real, verdicts, branches, scored, questions))
        return batches

    def _questions(self, packed: Packed) -> Questions:
        places, (options, answers) = torch.from_numpy(packed.places), torch.from_numpy(packed.questions).T
        return Questions(
            self._own(places), self._own(places.roll(-1)), answers, options.tolist(), int(places.max()) + 1
        )

    def _own(self, x: Tensor) -> Tensor:
        return local_part(x, self._context.rank(), self._context.size())
