"""Texts on which two implementations of a tokenizer are compared."""

import random
from collections.abc import Iterable

import tokenizers

EDGE_CASES = (
    "The quick brown fox jumps over the lazy dog, and isn't seen again until 2024-01-02.",
    "  two  spaces,   three, and         nine ",
    "def f(x):\n\tif x:\r\n        return [1, 2.5e-3]\n\n\n",
    "café cafe\u0301 naïve Straße ﬁn ½ \u00a0 Привет 你好",
    "🙂 👩‍🔬 ▁",
    " ",
    "",
)
_FRAGMENTS = (*"  \n\t.,:('\"-=/_aZé7٣你カ한ไ🙂\u0301\u00a0", "   ", "\r\n", "\n\n", "'s", "'RE", "12345", "camelCase")
_SAMPLED_PIECE_COUNT = 2000
_RANDOM_TEXT_COUNT = 1000
_FRAGMENTS_PER_TEXT = 12


def create_symbol_probes(symbols: Iterable[str]) -> list[str]:
    """Each symbol alone, repeated, inside a word and between spaces."""
    return [text for symbol in symbols for text in (symbol, f"{symbol}a{symbol}{symbol}b {symbol} c")]


def create_random_probes(backend: tokenizers.Tokenizer) -> list[str]:
    """A seeded sample of the vocabulary, alone and mixed with the character classes that pre-tokenizers split on."""
    rng = random.Random(0)
    token_ids = range(backend.get_vocab_size())
    pieces = [backend.decode([x]) for x in rng.sample(token_ids, min(len(token_ids), _SAMPLED_PIECE_COUNT))]
    texts = [
        "".join(rng.choice(rng.choice([pieces, _FRAGMENTS])) for _ in range(_FRAGMENTS_PER_TEXT))
        for _ in range(_RANDOM_TEXT_COUNT)
    ]
    return [*EDGE_CASES, *pieces, *texts]


def encode_probes(backend: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    return [backend.encode(text, add_special_tokens=False).ids for text in texts]
