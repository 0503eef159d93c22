"""Plain-text tables."""

import sys
from collections import Counter
from collections.abc import Sequence

_NAMED = 8


def plain(text: str, width: int) -> str:
    """Return a user's text on one line, with no control character, and cut in the middle to ``width``."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    keep = (width - 3) // 2
    return text if len(text) <= width else f"{text[: width - 3 - keep]}...{text[-keep:]}"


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


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Align the first column left and the others right."""
    lines = [list(header), *([plain(row[0], 48), *row[1:]] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in lines
    )


def show(value: object) -> None:
    """Print ``value``. A character that the console's encoding lacks is printed as its escape."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(str(value).encode(encoding, "backslashreplace").decode(encoding))
