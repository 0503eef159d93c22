"""Writing a result: whole or not at all, never over an input, and with users' text kept as text."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_fax._util.checks import UsageError

AnyPath = str | os.PathLike[str]

_FORMULA_START = re.compile(
    r"""(?<![^;\t\r\n])(?='|[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])"""
)  # four are full-width
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_NUMBER_OR_DATE = re.compile(
    rf"[$(.]?\d[\d .,:/-]*(e[+-]?\d+|[%)]|[ap]m)?|{_MONTH}[ /-]?\d+|\d+[ /-]?{_MONTH}([ /-]\d+)?",
    re.IGNORECASE,
)
_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,10}")  # a spreadsheet shows these as they are


class WriteError(UsageError, OSError):
    """A result could not be written. Code that catches ``OSError`` catches this too."""


def check_output(path: AnyPath, inputs: Iterable[AnyPath | None] = ()) -> Path:
    """Return ``path`` with its links followed, if a result may be written there. Call it before long work."""
    target = Path(path).expanduser().resolve()
    if os.fspath(path).endswith(("/", os.sep)) or (target.exists() and not target.is_file()):
        raise UsageError(f"{path} is a folder or a device. Give the name of a file to write.")
    given = [os.path.expanduser(file) for file in inputs if file]
    if target.exists() and any(os.path.exists(file) and target.samefile(file) for file in given):
        raise UsageError(
            f"{path} is also an input, and would be lost. Give another name for the result."
        )
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"Cannot write {path}: {folder} is not a folder that you may write to.")
    if target.exists():
        try:
            target.open("r+b").close()
        except OSError as error:
            raise WriteError(
                f"Cannot replace {path}: it is read-only, or open in another program such as Excel. Close it, or give "
                "another name."
            ) from error
    return target


@contextmanager
def atomic_write(path: AnyPath, inputs: Iterable[AnyPath | None] = ()) -> Iterator[Path]:
    """Yield a path to write to, which replaces ``path`` when the block ends without an error.

    It has the same name in a hidden folder, so a writer that goes by the suffix works. Files written beside it, such as
    an ONNX model's external weights, move with it. If the finished file cannot replace the old one, it is kept in a
    folder that the error names.
    """
    inputs = list(inputs)
    target = check_output(path, inputs)
    folder = target.with_name(f".partial-{secrets.token_hex(4)}")
    try:
        folder.mkdir(
            parents=True
        )  # on Windows, a file would keep the owner-only permissions of a `tempfile` folder
        yield folder / target.name
        _move_into_place(folder, target, inputs)
    except (OSError, RuntimeError) as error:
        if cause := _cause_of_failed_write(error, folder):
            raise WriteError(
                f"Cannot write {path}: {cause}. Free some space, or give another folder."
            ) from error
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _move_into_place(folder: Path, target: Path, inputs: list[AnyPath | None]) -> None:
    files = sorted(
        folder.iterdir(), key=lambda file: file.name == target.name
    )  # the named file goes last
    try:
        places = [check_output(target.with_name(file.name), inputs) for file in files]
        for file, place in zip(files, places, strict=True):
            file.replace(place)
    except OSError as error:
        kept = folder.rename(folder.with_name(folder.name.replace(".partial", "unsaved")))
        raise WriteError(
            f"Cannot replace {target}, which may be open in another program such as Excel. The result is kept as "
            f"{kept / target.name}."
        ) from error


def _cause_of_failed_write(error: Exception, folder: Path) -> str | None:
    """Return why a write in ``folder`` failed, or None if the error is another one, such as an unreadable input."""
    if isinstance(error, OSError):
        is_ours = error.filename is None or Path(str(error.filename)).is_relative_to(folder)
        return error.strerror if is_ours else None
    return (
        "the disk may be full" if "inline_container" in str(error) else None
    )  # from torch's own archive writer


def csv_text(text: str) -> str:
    """Return a user's text as a CSV cell that no spreadsheet runs or rewrites. ``csv.writer`` does the quoting.

    An apostrophe goes before a formula's sign, also where a spreadsheet that splits on semicolons or tabs would start
    a cell, and before what it would take for a number or a date. One that is there already is doubled, so that
    dropping one at each such place gives the text back.

    >>> [csv_text(name) for name in ("cat", "=1+1", " @home", "'tis", "a;=1", "7", "007", "1-2")]
    ['cat', "'=1+1", "' @home", "''tis", "a;'=1", '7', "'007", "'1-2"]
    """
    guarded = _FORMULA_START.sub("'", text)
    is_rewritten = _NUMBER_OR_DATE.fullmatch(text.strip()) and not _WHOLE_NUMBER.fullmatch(text)
    return (
        f"'{guarded}"
        if (is_rewritten or text.startswith(("\t", "\r", "\n"))) and guarded[0] != "'"
        else guarded
    )
