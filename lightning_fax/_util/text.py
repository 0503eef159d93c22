"""Showing users' text, such as class names, in messages and in the console."""

import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile

_NAMED = 8  # texts that `join_truncated` spells out


def plain(text: str, width: int) -> str:
    """Return a user's text on one line, with no control character, and cut in the middle to ``width``."""
    if not text.isprintable():
        text = "".join(map(_printable, text))
    if len(text) <= width:
        return text
    tail = (width - 3) // 2
    head = width - 3 - tail
    return f"{text[:head]}...{text[-tail:]}"


def join_truncated(texts: Sequence[str]) -> str:
    """Join the first few of users' texts, and count the rest."""
    more = f"; and {len(texts) - _NAMED} more" if len(texts) > _NAMED else ""
    return "; ".join(plain(text, 200) for text in texts[:_NAMED]) + more


def short_names(names: Sequence[str], width: int) -> list[str]:
    """Cut class names to ``width``. Those that would look alike keep where they differ, or else get their index."""
    alike = defaultdict(list)
    for k, name in enumerate(names):
        alike[plain(name, width)].append(k)
    cut = [""] * len(names)
    for text, members in alike.items():
        by_position = zip(*(names[k] for k in members), strict=False)
        shared = len(list(takewhile(lambda chars: len(set(chars)) == 1, by_position)))
        for k in members:
            is_cut = len(members) > 1 and len(names[k]) > width
            cut[k] = _keeping(names[k], shared, width) if is_cut else text
    times = Counter(cut)
    return [
        text if times[text] == 1 else plain(f"{k}: {names[k]}", width)
        for k, text in enumerate(cut)
    ]


def columns_of(text: str) -> int:
    """Return the width of a text in the console, where a Japanese character takes two columns."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def show(value: object) -> None:
    """Print ``value``. A character that the console's encoding lacks is printed as its escape."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(str(value).encode(encoding, "backslashreplace").decode(encoding))


def _printable(char: str) -> str:
    # Python takes every space but ASCII's for unprintable, also the one that Japanese is typed with.
    is_shown = char.isprintable() or char == "\u3000"
    return char if is_shown else repr(char)[1:-1]


def _keeping(name: str, position: int, width: int) -> str:
    """Cut a name to ``width``, and keep its start and the word at ``position``."""
    head = width // 4
    word = max(name.rfind(separator, 0, position) for separator in " _-") + 1
    start = max(word, position - head, head)
    text = f"{name[:head]}...{name[start:]}"
    return plain(text if len(text) <= width else f"{text[: width - 3]}...", width)
