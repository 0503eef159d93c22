"""Showing users' text, such as class names, in messages and in the console."""

import sys
from collections import Counter
from collections.abc import Sequence

_NAMED = 8  # texts that `join_truncated` spells out


def plain(text: str, width: int) -> str:
    """Return a user's text on one line, with no control character, and cut in the middle to ``width``."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    if len(text) <= width:
        return text
    tail = (width - 3) // 2
    head = width - 3 - tail
    return f"{text[:head]}...{text[-tail:]}"


def join_truncated(texts: Sequence[str]) -> str:
    """Join the first few of users' texts, and count the rest."""
    more = f"; and {len(texts) - _NAMED} more" if len(texts) > _NAMED else ""
    return "; ".join(plain(text, 100) for text in texts[:_NAMED]) + more


def short_names(names: Sequence[str], width: int) -> list[str]:
    """Cut class names to ``width``. Those that then look alike start with their index."""
    cut = [plain(name, width) for name in names]
    times = Counter(cut)
    return [
        text if times[text] == 1 else plain(f"{k}: {names[k]}", width)
        for k, text in enumerate(cut)
    ]


def show(value: object) -> None:
    """Print ``value``. A character that the console's encoding lacks is printed as its escape."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(str(value).encode(encoding, "backslashreplace").decode(encoding))
