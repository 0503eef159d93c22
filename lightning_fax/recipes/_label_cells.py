"""Reading several labels an image from a table: a list in one cell, or a column for each label."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping

from lightning_fax._data.flags import UNKNOWN
from lightning_fax._util.checks import UsageError
from lightning_fax.recipes._label_table import is_missing
from lightning_fax.recipes._listing import folded

SEVERAL_LABELS = (
    "give `ImageTable` a table with `label_separator` (a list in one cell) or `label_columns`"
)
_WORDS = {"true": 1, "yes": 1, "y": 1, "x": 1, "false": 0, "no": 0, "n": 0, "?": UNKNOWN}
_NUMBER = re.compile(r"(0|1|-1)([.,]0+)?")


def listed_labels(cell: str, separator: str) -> list[str]:
    """Split a cell into its labels. It may also be a list as Python writes it, such as ['cat', 'dog']."""
    if cell.startswith("[") and cell.endswith("]"):
        labels = [part.strip().strip("'\"") for part in cell[1:-1].split(separator)]
    else:
        labels = [part.strip() for part in cell.split(separator)]
    return [label for label in labels if label]


def flag_of(cell: str, where: str) -> int | None:
    """Return 1, 0 or ``UNKNOWN``, or None for an empty cell, whose meaning depends on the rest of the table."""
    if is_missing(cell):
        return UNKNOWN if cell else None
    if number := _NUMBER.fullmatch(cell):
        return int(number[1])
    if folded(cell) not in _WORDS:
        raise UsageError(
            f"{where} is {cell!r}. Write 1 if the image has the label, 0 if not, and -1 if it is "
            "unknown."
        )
    return _WORDS[folded(cell)]


def empty_cell_flag(
    rows: Collection[Mapping[str, str]], columns: Collection[str], table: str
) -> int:
    """Return what an empty cell means: ``UNKNOWN`` if other cells say no, and 0 if the table only ticks labels."""
    cells = {row[column]: column for row in rows for column in columns}
    flags = [flag_of(cell, f"{table}: a cell of `{column}`") for cell, column in cells.items()]
    return UNKNOWN if 0 in flags else 0


def warn_of_joined_labels(classes: Collection[str]) -> None:
    """Warn where classes look like lists of labels. Commas and spaces count only between the names of other classes."""
    alone = set(map(folded, classes))
    for separator in ";|,+/ ":
        parts = {
            name: [folded(part) for part in listed_labels(name, separator)] for name in classes
        }
        uses = Counter(part for listed in parts.values() for part in listed)
        for name, listed in parts.items():
            if separator in ";|":
                is_list = any(uses[part] > 1 for part in listed)
            else:
                is_list = alone.issuperset(listed)
            if len(listed) > 1 and is_list:
                warnings.warn(
                    f"{name!r} looks like several labels, but is read as one class of its own. "
                    "If an image may have "
                    f'several labels, set the data\'s `label_separator: "{separator}"`.',
                    stacklevel=1,
                )
                return
