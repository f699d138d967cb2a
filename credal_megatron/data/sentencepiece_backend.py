"""A SentencePiece model, rebuilt from the parts of `tokenizers`."""

import re
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from ..errors import DataError
from .tokenizer_probes import EDGE_CASES, create_symbol_probes, encode_probes

_SPACE = "▁"
_NEVER = -1e4  # a Unigram score that loses to any other way of spelling the piece
_USER_SYMBOL_SCORE_PER_BYTE = 0.1  # in SentencePiece's Unigram model, for each byte after the first
_FIRST_PLACEHOLDER = 0x108000  # in a private use area of Unicode
_EXPORT_ADVICE = "Use a Hugging Face tokenizer, or leave data.tokenizer unset to have one trained."


def parse_model(processor: sentencepiece.SentencePieceProcessor) -> Any:
    return sentencepiece_model_pb2.ModelProto.FromString(processor.serialized_model_proto())  # type: ignore[attr-defined]


def convert_exactly(processor: sentencepiece.SentencePieceProcessor) -> tokenizers.Tokenizer:
    """Raises DataError if the converted tokenizer gives other ids than `processor`."""
    model = parse_model(processor)
    backend = convert(model)
    symbols = _get_user_symbols(model)
    texts = [*EDGE_CASES, *create_symbol_probes({*symbols, *(symbol.replace(_SPACE, " ") for symbol in symbols)})]
    if any(_SPACE in symbol for symbol in symbols):
        # Under a Unigram model the splits of a run tie, and the two libraries round the preceding scores differently.
        texts += [f"{EDGE_CASES[0][:end]}{' ' * count}b" for end in range(20) for count in range(2, 20)]
    for text, actual_ids in zip(texts, encode_probes(backend, texts), strict=True):
        if actual_ids != processor.encode(text):
            raise DataError(
                f"transformers would encode {text!r} differently from this SentencePiece model, so it cannot be "
                f"exported. {_EXPORT_ADVICE}"
            )
    return backend


def convert(model: Any) -> tokenizers.Tokenizer:
    """`model` is a SentencePiece ModelProto."""
    spec, symbols = model.normalizer_spec, _get_user_symbols(model)
    backend = tokenizers.Tokenizer(_subwords(model))
    backend.normalizer = normalizers.Sequence(_normalizers(spec, symbols))
    if symbols and isinstance(backend.model, models.BPE):
        _isolate_user_symbols(backend, symbols)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)] if spec.add_dummy_prefix else steps)
    special_pieces = [piece.piece for piece in model.pieces if piece.type in (piece.UNKNOWN, piece.CONTROL)]
    backend.add_tokens([AddedToken(piece, normalized=False, special=True) for piece in special_pieces])
    return backend


def _get_user_symbols(model: Any) -> list[str]:
    """Longest first, which is the order in which they match."""
    return sorted((piece.piece for piece in model.pieces if piece.type == piece.USER_DEFINED), key=len, reverse=True)


def _isolate_user_symbols(backend: tokenizers.Tokenizer, symbols: list[str]) -> None:
    """SentencePiece's BPE matches them in the normalized text and never merges them.

    An AddedToken differs: its pattern is normalized too, or else the text after it gains a dummy prefix.
    """
    # `ignore_merges` gives an isolated symbol its id. It would do so for a literal `<s>` or `<0x41>` too, so a
    # segment that spells a piece which no merge produces is split after its first token.
    unreachable_patterns = []
    for piece in sorted(backend.get_vocab().keys() - set(symbols)):
        first_token, *other_tokens = backend.model.tokenize(piece)
        if other_tokens:
            head = piece.encode()[: first_token.offsets[1]].decode(errors="ignore") or piece[0]
            unreachable_patterns.append(f"{re.escape(head)}(?={re.escape(piece.removeprefix(head))}\\z)")
    patterns = ["|".join(map(re.escape, symbols)), rf"\A(?:{'|'.join(unreachable_patterns)})"]
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(x), "isolated") for x in patterns])
    backend.model.ignore_merges = True


def _subwords(model: Any) -> models.Model:
    trainer = model.trainer_spec
    unknown = next(number for number, piece in enumerate(model.pieces) if piece.type == piece.UNKNOWN)
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}
    if trainer.model_type == trainer.UNIGRAM:
        scores |= {x: _USER_SYMBOL_SCORE_PER_BYTE * (len(x.encode()) - 1) for x in _get_user_symbols(model)}
        pieces = [(piece.piece, scores.get(piece.piece, _NEVER)) for piece in model.pieces]
        return models.Unigram(pieces, unknown, trainer.byte_fallback)
    if trainer.model_type != trainer.BPE:
        raise DataError(f"transformers supports only BPE and Unigram SentencePiece models. {_EXPORT_ADVICE}")
    # SentencePiece joins the two neighbours that make the best-scoring piece, wherever they divide it.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    ids = {piece.piece: number for number, piece in enumerate(model.pieces)}
    return models.BPE(
        ids, merges, unk_token=model.pieces[unknown].piece, fuse_unk=True, byte_fallback=trainer.byte_fallback
    )


def _normalizers(spec: Any, symbols: list[str]) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        # SentencePiece exempts user-defined symbols, such as a newline, from the character map.
        character_map = normalizers.Precompiled(spec.precompiled_charsmap)
        affected_symbols = [x for x in symbols if character_map.normalize_str(x) != x]
        placeholders = {symbol: chr(_FIRST_PLACEHOLDER + index) for index, symbol in enumerate(affected_symbols)}
        steps += [normalizers.Replace(symbol, placeholder) for symbol, placeholder in placeholders.items()]
        steps.append(character_map)
        steps += [normalizers.Replace(placeholder, symbol) for symbol, placeholder in placeholders.items()]
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(rf"\A +|[ {_SPACE}]+\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return [*steps, normalizers.Replace(" ", _SPACE)]
