"""Bringing a reference to the length of the input, so that there is a line between them."""

from difflib import SequenceMatcher

from ...hf.prefill import shared_length


def common_ends(a: list[int], b: list[int]) -> tuple[int, int]:
    """How many tokens the two share at the start, and how many more at the end."""
    start = shared_length(a, b)
    return start, shared_length(a[start:][::-1], b[start:][::-1])


def cut_or_pad(ids: list[int], reference: list[int], filler: int) -> list[int]:
    """The shared ends stay in place, so that the model still reads its answer at the token it was trained to."""
    start, end = common_ends(ids, reference)
    middle = _fit(reference[start : len(reference) - end], len(ids) - start - end, filler)
    return ids[:start] + middle + ids[len(ids) - end :]


def align(ids: list[int], reference: list[int], filler: int) -> list[int]:
    """Every shared stretch stays in place, so that only the tokens that differ get an attribution."""
    start, end = common_ends(ids, reference)
    ours, theirs = ids[start : len(ids) - end], reference[start : len(reference) - end]
    edits = SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    middle = [token for _, a, b, c, d in edits for token in _fit(theirs[c:d], b - a, filler)]
    return ids[:start] + middle + ids[len(ids) - end :]


def _fit(ids: list[int], length: int, filler: int) -> list[int]:
    return ids[:length] + [filler] * (length - len(ids))
