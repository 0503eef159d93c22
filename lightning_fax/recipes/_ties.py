"""Finding a column of a label table that ties rows together, as a patient's id does."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from lightning_fax._util.checks import UsageError
from lightning_fax.recipes._label_table import is_missing
from lightning_fax.recipes._listing import folded

_THINGS = (
    "patient|subject|participant|person|individual|user|author|writer|animal|lesion|case|study|"
    "exam|visit|series|scan|slide|specimen|session|video|sequence"
)
_ID = "id|uid|uuid|no|nr|num|number|code|name"
_NAMES_A_THING = re.compile(
    rf"({_THINGS})( ?({_ID}))?|.*({_THINGS}) ?(instance ?)?({_ID})|[psu]id|mrn"
)
_NAMES_AN_ID = re.compile(r"(.* )?(id|uid|uuid)")
_FOLDER_OF_A_THING = re.compile(rf"(?:^|/)((?:{_THINGS})[ _-]?\d+)/")
_FEWEST_SETS = 10  # fewer values are categories, such as sites
_LARGEST_MEAN_SET = 20  # rows


def refuse_ties(
    columns: Mapping[str, Sequence[str]], files: Sequence[str], labels: Sequence[str], table: str
) -> None:
    """Stop and ask if some rows plainly belong together, since a split that divides them makes every score too good.

    Args:
        columns: The cells of each column that has no other use, by its name.
        files: Each row's image, as a path in its folder.
        labels: A text for each row's labels.
        table: The table's name.
    """
    tying = {name: cells for name, cells in columns.items() if _ties_rows(name, cells, labels)}
    ways_out = (
        "Rows that belong together must share a split, or the held-out scores are too good. {} If "
        "the images are independent, set `keep_together: false`."
    )
    if tying:
        # Where a patient has several lesions, the patient keeps the lesions together too.
        name = min(tying, key=lambda name: len(_sets(tying[name], labels)))
        sizes = [len(rows) for rows in _sets(tying[name], labels) if len(rows) > 1]
        raise UsageError(
            f"In {table}, {sum(sizes):,} rows share their `{name}` with another row. "
            + ways_out.format(f"Set the data's `keep_together: {name}`.")
        )
    matches = (_FOLDER_OF_A_THING.search(file.casefold()) for file in files)
    folders = Counter(match[1] for match in matches if match)
    if len(folders) >= _FEWEST_SETS and max(folders.values()) > 1:
        raise UsageError(
            f"In {table}, several images lie in one folder such as {folders.most_common(1)[0][0]}. "
            + ways_out.format("Put those names in a column, and give it as `keep_together`.")
        )


def _ties_rows(name: str, cells: Sequence[str], labels: Sequence[str]) -> bool:
    sets = _sets(cells, labels)
    shared = [rows for rows in sets if len(rows) > 1]
    if not shared or len(sets) < 3:
        return False
    words = re.sub(r"[\W_]+", " ", folded(name)).strip()
    if _NAMES_A_THING.fullmatch(words):
        # A column such as `lesion` or `scan` may also name a few kinds of them.
        return len(sets) >= _FEWEST_SETS or not re.fullmatch(_THINGS, words)
    if len(sets) < max(_FEWEST_SETS, len(cells) / _LARGEST_MEAN_SET):
        return False
    agreeing = sum(rows[1:].count(rows[0]) for rows in shared)
    repeats = sum(len(rows) - 1 for rows in shared)
    # A column that only restates the label, as `class_id` does, ties nothing.
    if agreeing == repeats and len(sets) <= len(set(labels)):
        return False
    if _NAMES_AN_ID.fullmatch(words):
        return True
    # Under any name, many small sets whose rows agree in their label, far more often than chance has it, are tied.
    chance = sum((rows / len(labels)) ** 2 for rows in Counter(labels).values())
    is_beyond_chance = chance ** len(shared) < 1e-4 and chance < 0.8
    return is_beyond_chance and agreeing >= 0.95 * repeats


def _sets(cells: Sequence[str], labels: Sequence[str]) -> list[list[str]]:
    """Return, for each value of a column, the labels of the rows that have it."""
    sets = defaultdict(list)
    for cell, label in zip(cells, labels, strict=True):
        if not is_missing(cell):
            sets[folded(cell)].append(label)
    return list(sets.values())
