"""Reading a table of labels as people save it."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from lightning_fax._core.checks import UsageError
from lightning_fax.recipes._image_files import clean

_SEPARATORS = ",;\t|"
_FORMULA_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> dict[int, dict[str, str]]:
    """Return the cells of the named columns, by line number.

    The header is the first row that has every required name, in any letter case. Rows above it, and empty ones, are
    skipped.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read the label table {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    for separator in _SEPARATORS:
        lines = io.StringIO(text)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for cells in reader:
            header = [clean(cell).casefold() for cell in cells]
            if all(name.casefold() in header for name in required):
                names = [name for name in (*required, *optional) if name.casefold() in header]
                if any(header.count(name.casefold()) > 1 for name in names):
                    raise UsageError(f"{path}, line {reader.line_num}: a column's name appears twice. Rename one.")
                return _records(path, _rows(path, lines, separator, reader.line_num), header, names, required)
    raise UsageError(f"{path} has no header row with the columns {list(required)}. Add one, or rename the columns.")


def _rows(path: Path, lines: Iterable[str], separator: str, above: int) -> dict[int, list[str]]:
    reader, rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), {}
    line = above + 1
    try:
        for cells in reader:
            rows[line], line = [clean(cell) for cell in cells], above + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: a quote does not close at its cell's end. Correct it.") from error
    return rows


def _records(
    path: Path, rows: dict[int, list[str]], header: list[str], names: list[str], required: Sequence[str]
) -> dict[int, dict[str, str]]:
    records = {}
    for line, cells in rows.items():
        if not any(cells) or [cell.casefold() for cell in cells] == header:
            continue
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line}: more cells than the header has. Quote cells that hold the separator."
            )
        by_column = dict(zip(header, cells, strict=False))
        records[line] = {name: by_column.get(name.casefold(), "") for name in names}
        if empty := [name for name in required if not records[line][name]]:
            raise UsageError(f"{path}, line {line}: `{empty[0]}` is empty. Fill it in, or remove the row.")
        if error := next((cell for cell in records[line].values() if _FORMULA_ERROR.fullmatch(cell)), None):
            raise UsageError(f"{path}, line {line}: {error} is a spreadsheet's error. Correct it, or remove the row.")
    if not records:
        raise UsageError(f"{path} has no rows below its header.")
    return records
