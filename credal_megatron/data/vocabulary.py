"""Train a lossless SentencePiece BPE tokenizer on a bounded sample of the data."""

import heapq
import io
import math
import random
from collections import Counter
from collections.abc import Iterator

import sentencepiece

from ..errors import DataError
from .readers import Documents
from .tokenizer import SentencePieceTokenizer, Tokenizer

SCAN_CHARS = 200_000_000  # read in all, an equal share from each source
SAMPLE_CHARS = 10_000_000  # kept of those
FILES_PER_SOURCE = 1_000
PASSAGE_CHARS = 2_000  # the trainer drops long sentences, so documents go in as passages

CHARS_PER_PIECE = 200
DEFAULT_SIZES = (512, 32_000)
FIXED_PIECES = 256 + 3  # the bytes, <unk>, <s> and </s>
SMALLEST_SIZE = FIXED_PIECES + 1


def train_tokenizer(sources: list[list[str]], column: str, vocab_size: int | None = None) -> Tokenizer:
    """`sources` holds the files of each source. Little text gives fewer than `vocab_size` pieces."""
    if vocab_size is not None and vocab_size < SMALLEST_SIZE:
        raise DataError(
            f"A vocabulary of {vocab_size} cannot hold the 256 bytes and the special tokens. "
            f"Ask for at least {SMALLEST_SIZE}."
        )
    passages = sample_passages(sources, column)
    if not passages:
        raise DataError(f"{sources[0][0]} holds no text to train a tokenizer on. Check the files and column.")
    if vocab_size is None:
        smallest, largest = DEFAULT_SIZES
        vocab_size = min(max(sum(map(len, passages)) // CHARS_PER_PIECE, smallest), largest)

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=_without_rare_characters(passages, math.ceil((vocab_size - FIXED_PIECES) * 0.75)),
        model_writer=model,
        model_type="bpe",
        vocab_size=min(vocab_size, SAMPLE_CHARS),
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        character_coverage=0.9999,
        max_sentence_length=4 * PASSAGE_CHARS,  # in bytes
        num_threads=1,
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())


def sample_passages(sources: list[list[str]], column: str) -> list[str]:
    """A seeded reservoir sample that always holds the first passage of each source."""
    draw = random.Random(0).random
    reservoir: list[tuple[float, str]] = []
    chars = 0
    for files in sources:
        for index, passage in enumerate(_scan(files, column, SCAN_CHARS // len(sources))):
            heapq.heappush(reservoir, (draw() if index else 1.0, passage))
            chars += len(passage)
            while chars > SAMPLE_CHARS:
                chars -= len(heapq.heappop(reservoir)[1])
    return [passage for _, passage in sorted(reservoir)]


def _scan(files: list[str], column: str, chars: int) -> Iterator[str]:
    """About `chars` characters from the starts of evenly spaced files."""
    files = files[:: math.ceil(len(files) / FILES_PER_SOURCE)]
    for index, file in enumerate(files):
        left_for_others = chars - chars // (len(files) - index)
        for document in Documents([file], column):
            for start in range(0, len(document), PASSAGE_CHARS):
                yield document[start : start + PASSAGE_CHARS]
            chars -= len(document)
            if chars <= left_for_others:
                break


def _without_rare_characters(passages: list[str], keep: int) -> Iterator[str]:
    """The trainer fails if the alphabet outnumbers the vocabulary. Rare characters are left to the bytes."""
    counts: Counter[str] = Counter(" ")
    for passage in passages:
        counts.update(passage)
    common = {character for character, _ in counts.most_common(keep)}
    # The trainer reads a tab as a boundary, and drops a sentence that holds U+2585.
    boundaries = dict.fromkeys(map(ord, counts.keys() - common | {"\u2585", "\0"}), "\t")
    return (passage.translate(boundaries) for passage in passages)
