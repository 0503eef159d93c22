"""Reading several labels an image from a table: a list in one cell, or a column for each label."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from lightning_fax._data.flags import UNKNOWN
from lightning_fax._util.checks import UsageError
from lightning_fax.recipes._label_table import is_missing
from lightning_fax.recipes._listing import folded

SEVERAL_LABELS = (
    "give `ImageTable` a table with `label_separator` (a list in one cell) or `label_columns`"
)
_WORDS = {"true": 1, "yes": 1, "y": 1, "x": 1, "false": 0, "no": 0, "n": 0, "?": UNKNOWN}
_NUMBER = re.compile(r"\+?(0|1|-1)([.,]0+)?(e\+00)?")
# A list, a tuple, a set or an array, as Python, JSON, numpy or R writes it.
_COLLECTION = re.compile(r"(?:c|set|frozenset|array|list)?([\[({].*[\])}])", re.DOTALL)
_QUOTED = re.compile(r"""(?<=[\[({,;|\s])(?:'(.*?)'|"(.*?)")(?=[\])},;|\s])""")


def listed_labels(cell: str, separator: str) -> list[str]:
    """Split a cell into its labels. It may also be a collection as a program writes it, such as ['cat', 'dog']."""
    labels = cell.split(separator)
    if collection := _COLLECTION.fullmatch(cell):
        inside = collection[1][1:-1]
        if quoted := _QUOTED.findall(re.sub(r", dtype=.*", ")", collection[1])):
            labels = [single or double for single, double in quoted]
        elif re.fullmatch(r"[\d\s,]*", inside):
            labels = inside.replace(",", " ").split()
        elif not re.search(r"[\[({]", inside) and (cell[0] in "[{" or separator in inside):
            labels = inside.split(separator if separator in inside else ",")
    return [label.strip() for label in labels if label.strip()]


def flag_of(cell: str, where: str) -> int | None:
    """Return 1, 0 or ``UNKNOWN``, or None for an empty cell, whose meaning depends on the rest of its column."""
    if is_missing(cell):
        return UNKNOWN if cell else None
    if number := _NUMBER.fullmatch(folded(cell).replace("\u2212", "-")):
        return int(number[1])
    if folded(cell) not in _WORDS:
        raise UsageError(
            f"{where} is {cell!r}. Write 1 if the image has the label, 0 if not, and -1 if it is "
            "unknown."
        )
    return _WORDS[folded(cell)]


def check_empty_cells(
    rows: Mapping[int, Mapping[str, str]], columns: Collection[str], table: str
) -> None:
    """Refuse empty cells in a column that also says no, or says nothing. In one that only ticks, they mean no."""
    unclear = {}
    for column in columns:
        lines = {row[column]: line for line, row in reversed(list(rows.items()))}
        flags = {
            flag_of(cell, f"{table}, line {line}: `{column}`") for cell, line in lines.items()
        }
        if {0, None} <= flags or flags == {None}:
            unclear[column] = lines[""]
    if unclear:
        column, line = next(iter(unclear.items()))
        raise UsageError(
            f"{table}, line {line}: `{column}` is empty, and the column does not just tick its "
            "images. So the label could be absent, as in CheXpert, or it could be unknown. Fill the "
            "empty cells with 0 for absent, or with -1 for unknown, as with pandas: "
            f"`table.fillna(dict.fromkeys({list(unclear)}, 0))`."
        )


def joined_labels(
    classes: Collection[str], accepted: Collection[str], own_separator: str | None
) -> Iterator[str]:
    """Yield a message for each class that looks like a list of labels, unless it is among ``accepted``.

    With one class an image, a class such as "red panda" beside "red" and "panda" is still scored rightly. With several
    labels it would count as neither, so more separators are looked for.
    """
    alone = {folded(label) for name in classes for label in listed_labels(name, "\n")[:1]}
    for separator in ";|,+/& " if own_separator else ";|,":
        parts = {
            name: [folded(part) for part in listed_labels(name, separator)] for name in classes
        }
        uses = Counter(part for listed in parts.values() for part in listed)
        for name, listed in parts.items():
            if separator in (";|," if own_separator else ";|"):
                is_list = any(uses[part] > 1 for part in listed)
            else:
                is_list = alone.issuperset(listed)
            if len(listed) > 1 and is_list and name not in accepted:
                way_out = f'set the data\'s `label_separator: "{separator}"`'
                if own_separator:
                    way_out = f'write "{own_separator}" between them, or {way_out}'
                yield (
                    f"{name!r} looks like several labels. If it is, {way_out}. If it is one, say "
                    f"so with `rename: {{{name!r}: {name!r}}}`."
                )
