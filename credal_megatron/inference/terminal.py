"""Showing generated text as it comes, coloured by one figure of each token."""

import os
import sys
from bisect import bisect_right
from collections.abc import Iterable

from ..errors import escape_control_characters
from .results import Token

ABSTAINED = "[abstained]"
# Where each colour starts. Vacuity's scale differs between models by orders of magnitude.
BANDS = {"uncertainty": (0.25, 0.5, 0.75), "vacuity": (0.01, 0.03, 0.1)}
_COLOURS = ("39", "36", "33", "31")  # the terminal's own, cyan, yellow, red


def show(answers: Iterable[Iterable[Token]], figure: str) -> None:
    """Print the answers on stdout, with a blank line between them. One without tokens is an abstention."""
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    if coloured and sys.stderr.isatty():
        print(_legend(figure), file=sys.stderr)
    for number, tokens in enumerate(answers):
        if number:
            print()
        band, has_tokens = 0, False
        for token in tokens:
            has_tokens = True
            # A character that takes several tokens has the colour of the least sure.
            band = max(band, bisect_right(BANDS[figure], getattr(token, figure)))
            if token.text:
                text = _escape_text(token.text.replace("\r", ""))
                print(_paint(text, band) if coloured else text, end="", flush=True)
                band = 0
        print("" if has_tokens else ABSTAINED, flush=True)


def print_lines(*lines: str) -> None:
    """Print text that has file names, column names or other user input."""
    print(_escape_text("\n".join(lines)))


def _escape_text(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return escape_control_characters(text).encode(encoding, "backslashreplace").decode(encoding)


def _paint(text: str, band: int) -> str:
    return f"\x1b[{_COLOURS[band]}m{text}\x1b[0m"


def _legend(figure: str) -> str:
    starts = BANDS[figure]
    labels = [f"below {starts[0]}", *(f"from {start}" for start in starts)]
    scale = "  ".join(_paint(label, band) for band, label in enumerate(labels))
    return f"{figure}: {scale}  (a ranking, not a probability of error)"
