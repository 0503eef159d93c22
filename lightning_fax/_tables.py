"""Plain-text tables."""

from collections.abc import Sequence


def plain(text: str, width: int) -> str:
    """Return a user's text on one line, with no control character, and cut in the middle to ``width``."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    keep = (width - 3) // 2
    return text if len(text) <= width else f"{text[: width - 3 - keep]}...{text[-keep:]}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], first_width: int = 48) -> str:
    """Align the first column left and the others right."""
    lines = [list(header), *([plain(row[0], first_width), *row[1:]] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines
    )
