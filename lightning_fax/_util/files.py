"""Writing a result: whole or not at all, never over an input or a user's file, and with users' text kept as text."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lightning_fax._util.checks import UsageError
from lightning_fax._util.own_files import kind_of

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


def check_output(
    path: AnyPath, inputs: Iterable[AnyPath | None] = (), kind: str | None = None
) -> Path:
    """Return ``path`` with its links followed, if a result may be written there. Call it before long work.

    A file that is there must be empty, or an earlier result of ours. With ``kind``, one of those in ``own_files``, it
    must be a result of that kind.
    """
    target = check_place(path, inputs)
    if target.exists() and target.stat().st_size:
        with target.open("rb") as file:
            check_replaceable(file, os.fspath(path), kind)
    return target


def check_replaceable(file: IO[bytes], name: str, kind: str | None) -> None:
    """Refuse to replace an open file, unless it holds an earlier result of this kind, or of any kind for None."""
    found = kind_of(file, name)
    if found is None:
        raise UsageError(
            f"{name} exists and would be lost, since it is not a result as lightning-fax wrote "
            "it. Give another name, or delete that file first."
        )
    if kind not in (None, found):
        raise UsageError(
            f"{name} holds another kind of result ({found}), which would be lost. Give another "
            "name, or delete that file first."
        )


def check_place(path: AnyPath, inputs: Iterable[AnyPath | None] = ()) -> Path:
    """Return ``path`` with its links followed, if it can be written and is no input. Its content is not looked at."""
    target = Path(path).expanduser().resolve()
    if os.fspath(path).endswith(("/", os.sep)) or (target.exists() and not target.is_file()):
        raise UsageError(f"{path} is a folder or a device. Give the name of a file to write.")
    given = [os.path.expanduser(file) for file in inputs if file]
    if target.exists() and any(os.path.exists(file) and target.samefile(file) for file in given):
        raise UsageError(
            f"{path} is also an input, and would be lost. Give another name for the result."
        )
    nearest = next(place for place in (target, *target.parents) if place.exists())
    if (nearest != target and not nearest.is_dir()) or not os.access(nearest, os.W_OK):
        raise UsageError(
            f"Cannot write {path}: you may not write to {nearest}. Give another name."
        )
    return target


@contextmanager
def atomic_write(
    path: AnyPath, inputs: Iterable[AnyPath | None] = (), *, is_backed_up: bool = False
) -> Iterator[Path]:
    """Yield a path to write to, which replaces ``path`` when the block ends without an error.

    It has the same name in a folder of its own, so a writer that goes by the suffix works. Files written beside it,
    such as an ONNX model's external weights, move with it. A finished file that cannot replace the old one stays in
    that folder, which the ``OSError`` names.

    Only an earlier result of the same kind is replaced, unless the caller keeps a copy of the file (``is_backed_up``).
    """
    inputs = list(inputs)
    target = check_place(path, inputs) if is_backed_up else check_output(path, inputs)
    # On Windows, a file would keep the owner-only permissions of a folder from `tempfile`.
    folder = target.with_name(f"unsaved-{secrets.token_hex(4)}")
    folder.mkdir(parents=True)
    try:
        yield folder / target.name
        # The named file goes last, so that it never stands without the others.
        files = sorted(folder.iterdir(), key=lambda file: file.name == target.name)
        places = [check_place(target.with_name(file.name), inputs) for file in files]
        if not is_backed_up:
            _check_drafts(files, target)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    for file, place in zip(files, places, strict=True):
        os.replace(file, place)
    folder.rmdir()


def _check_drafts(drafts: list[Path], target: Path) -> None:
    """Refuse finished files that would replace anything but an earlier result like them. The last is the main one."""
    *side_files, main = drafts
    with main.open("rb") as file:
        check_output(target, kind=kind_of(file, main.name))
    # Files beside an earlier result belong to it. Without one, they are someone else's.
    if not target.exists():
        for side_file in side_files:
            check_output(target.with_name(side_file.name))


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
