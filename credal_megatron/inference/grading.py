"""Comparing an answer with the gold ones, as SQuAD does, except that marks which carry meaning are kept."""

import re
import unicodedata
from collections import Counter

# Typographic forms that NFKC does not map to ASCII.
_ASCII_FORMS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-")
    | dict.fromkeys("\u2018\u2019\u02bc\u2032", "'")
    | dict.fromkeys("\u00d7\u22c5", "*")
    | dict.fromkeys("\u00f7\u2044\u2215", "/")
    | {"\u2264": "<=", "\u2265": ">=", "\u2260": "!="}
)
_SUPERSCRIPTS = re.compile("[\u2070\u00b9\u00b2\u00b3\u2074-\u207b]+")
_MIXED_FRACTION = re.compile("(?<=\\d)(?=[\u00bc-\u00be\u2150-\u215e])")

# An operand is a number, a one-letter variable or a bracketed expression.
_AFTER_OPERAND, _BEFORE_OPERAND = r"(?:(?<=[\d)])|(?<=\b[a-z]))", r"(?=[\d(]|[a-z]\b)"
_SPACED_OPERATOR = re.compile(
    rf"{_AFTER_OPERAND}\s+([-+*/^]|\*\*)\s+{_BEFORE_OPERAND}|\s*([<>!]?=+|[<>]+)\s*|(?<=\d)\s+(%)"
)
_LIST_COMMA = re.compile(r"(?<=\d),(?!(?:\d\d,)*\d{3}(?!\d))|(?<=\b[a-z]),")  # unlike the comma in 1,000
# The article, unlike the letter in "A, C", "A and C" and "vitamin A".
_ARTICLE_A = re.compile(r"""(?<![^\s"'(])a\s+(?!(?:[a-z]|and|or|is)\b(?![-.']\w))(?=["'($]*\w)""")
_MEANINGFUL_MARKS = (
    r"(?<!\w)-(?=[^\W_]|[$€£¥(]|\.\d)",  # -5, -x, -$5
    r"(?<=\de)-(?=\d)",  # 1e-3
    r"(?:(?<=\b[a-z])|(?<=\b[a-z]{2}))-(?![\w-])",  # B-
    r"(?<![^\W\d])\.(?=\d)",  # 1.5, .5
    r"(?<=\d)[-:](?=\d)",  # 1914-1918, 1:5
    rf"{_AFTER_OPERAND}(?:[-/]|\*\*?){_BEFORE_OPERAND}(?<![a-z]-)",  # 2*3, m/s; not B-52
    rf"(?<=\b[a-z])-{_BEFORE_OPERAND}(?!\d\d)",  # x-y, n-1
    r"(?<=(?<![\w*])[a-z])(?:\*(?![\w*])|'+(?=\())",  # A*, f'(x)
    r"(?<=\w)#+|(?<=\d)%|!(?==)|(?<=\d)(?<!\d\d\d)!",  # C#, 5%, x!=5, 5!; not 1914!
)
_MARK = re.compile(rf"({'|'.join(_MEANINGFUL_MARKS)})|[^\w\s]|_")
_MATH_NAME = re.compile(
    r"\\[a-z]+|(?<![a-z])(?:a?(?:sin|cos|tan)h?|cot|sec|log|ln|exp|sqrt|abs|max|min|pi|inf)(?![a-z])"
)
# Every mark matters in text that has no word, other than those names, and has an operator or a list: (1+2)*3, [0, 1).
_FORMULA = re.compile(r"(?!.*[^\W\d]{2}).*(?:[\w)}]\s*[-+*/^,]\s*[\w(]|[\w}]\{)", re.DOTALL)
_TRAILING_ZEROS = re.compile(r"(-?\d+)\.0+")  # a float column gives 18.0 for 18


def exact_match(answer: str, gold: list[str]) -> bool:
    return any(_split_words(answer) == _split_words(text) for text in gold)


def f1(answer: str, gold: list[str]) -> float:
    """Of the words in common, with the gold answer that suits best."""
    said = Counter(_split_words(answer))
    golds = (Counter(_split_words(text)) for text in gold)
    return max((2 * (said & words).total() / (said.total() + words.total()) for words in golds), default=0.0)


def _split_words(text: str) -> list[str]:
    """SQuAD's rule leaves nothing of "the" or "?", and all such answers would be equal. Here they stay apart."""
    text = _normalize_unicode(text)
    preserved_marks = "()[]{}*/\\" if _FORMULA.match(_MATH_NAME.sub("x", text)) and text[:2] != "**" else ""

    def replace_mark(match: re.Match[str]) -> str:
        category = unicodedata.category(match[0][0])
        is_punctuation = category.startswith("P") or category == "Cf" or match[0] in "$`"
        return match[0] if match[1] or not is_punctuation or match[0] in preserved_marks else ""

    compact_text = _SPACED_OPERATOR.sub(r"\1\2\3", _ARTICLE_A.sub("", text))
    bare_text = _MARK.sub(replace_mark, _LIST_COMMA.sub(" ", compact_text))
    if integer_match := _TRAILING_ZEROS.fullmatch(bare_text.strip()):
        return [integer_match[1]]
    return re.sub(r"\b(an|the)\b", " ", bare_text).split() or bare_text.split() or [text.strip()]


def _normalize_unicode(text: str) -> str:
    """NFKC alone would turn 10² into 102, and 1½ into 11/2. An acute accent alone is used as an apostrophe."""
    text = _MIXED_FRACTION.sub(" ", _SUPERSCRIPTS.sub(r"^\g<0>", text)).replace("\u00b4", "'")
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold()).translate(_ASCII_FORMS)
