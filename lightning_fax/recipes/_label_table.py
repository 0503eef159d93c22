"""Reading a table of labels as people save it."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path

from lightning_fax._util.checks import UsageError
from lightning_fax.recipes._listing import clean, folded

_SEPARATORS = ",;\t|"
_FORMULA_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
# A missing value, as R, numpy, pandas and SQL write it.
_MISSING = ("", "NA", "N/A", "n/a", "<NA>", "nan", "NaN", "NULL", "null", "\\N")
# 3 or 3.0, but not 3.000, which may be three thousand.
_WHOLE = re.compile(r"\+?(\d+)(?:[.,](?!000$)0+)?")
_EXPONENT = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d\d")


def is_missing(cell: str) -> bool:
    return cell in _MISSING


def whole_number(cell: str) -> str | None:
    """Return the digits of a whole number, however a spreadsheet or numpy has written it."""
    if _EXPONENT.fullmatch(cell):
        value = Decimal(cell.replace(",", "."))
        return str(int(value)) if value == int(value) else None
    return match[1] if (match := _WHOLE.fullmatch(cell)) else None


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    may_be_empty: Sequence[str | None] = (),
) -> dict[int, dict[str, str]]:
    """Return each row's cells, by line number. The named columns keep those names, and the others are in lower case.

    The header is the first row that has every required name, in any letter case. Rows above it, and empty ones, are
    skipped.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read the label table {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    filled = [name for name in required if name not in may_be_empty or required.count(name) > 1]
    broken = ""
    for separator in _SEPARATORS:
        lines = io.StringIO(text)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                header = [_column(cell) for cell in cells]
                if all(_column(name) in header for name in required):
                    names = [name for name in (*required, *optional) if _column(name) in header]
                    if any(header.count(_column(name)) > 1 for name in names):
                        raise UsageError(
                            f"{path}, line {line}: a column's name appears twice. Rename one."
                        )
                    rows = _rows(path, lines, separator, reader.line_num)
                    return _records(path, rows, cells, names, filled)
                line = reader.line_num + 1
        except csv.Error:  # a cell that never ends
            broken = f" A quote on line {line} does not close."
    first = text.strip().partition("\n")[0][:200]
    raise UsageError(
        f"{path} has no header row with the columns {list(required)}. It starts {first!r}.{broken}"
    )


def _column(name: str) -> str:
    return folded(name.replace("_", " "))


def _rows(path: Path, lines: Iterable[str], separator: str, above: int) -> dict[int, list[str]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows = {}
    line = above + 1
    try:
        for cells in reader:
            rows[line] = [clean(cell) for cell in cells]
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: a quote does not close at its cell's end. Correct it."
        ) from error
    return rows


def _records(
    path: Path,
    rows: dict[int, list[str]],
    header: list[str],
    names: list[str],
    required: Sequence[str],
) -> dict[int, dict[str, str]]:
    named = set(map(_column, names))
    others = [folded(name) for name in header if name and _column(name) not in named]
    header = list(map(_column, header))
    records = {}
    for line, cells in rows.items():
        if not any(cells) or [_column(cell) for cell in cells] == header:
            continue
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line}: more cells than the header has. Quote cells that hold the "
                "separator."
            )
        by_column = dict(zip(header, cells, strict=False))
        records[line] = {name: by_column.get(_column(name), "") for name in names}
        if empty := [name for name in required if not records[line][name]]:
            raise UsageError(
                f"{path}, line {line}: `{empty[0]}` is empty. Fill it in, or remove the row."
            )
        for cell in records[line].values():
            if _FORMULA_ERROR.fullmatch(cell):
                raise UsageError(
                    f"{path}, line {line}: {cell} is a spreadsheet's error. Correct it, or remove "
                    "the row."
                )
        records[line] |= {name: by_column.get(_column(name), "") for name in others}
    if not records:
        raise UsageError(f"{path} has no rows below its header.")
    return records
