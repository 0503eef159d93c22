"""Telling a file that this package wrote by its content. No file is unpickled, so none can run code."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePath
from typing import IO

SIGNATURE = "Made with lightning-fax"  # in a page's footer, and in a figure's metadata

# The kinds that a caller names before long work.
PREDICTIONS = "table of predictions"
SUSPECT_LABELS = "table of suspect labels"
TUNED_CHECKPOINT = "checkpoint from `compare --save`"
SELMIX_CHECKPOINT = "checkpoint from SelMix"
AUDIT = "audit"
RULE = "rule"

_JSON_KEYS = {
    RULE: {"kind", "objective", "method"},
    "comparison": {"best", "tied", "validation"},
    "report": {"start", "best", "best_round"},
    AUDIT: {"parts", "slices", "suspect_labels"},
}
_PICKLED_KEYS = {
    TUNED_CHECKPOINT: [b"lightning_fax.Rule"],
    SELMIX_CHECKPOINT: [b"best_weights", b"format_version"],
    "run of `compare_focus`": [b"seconds", b"state_dict", b"format_version"],
}
_SCORE_CELL = re.compile(r"[01]\.\d{6}|yes|no|")
_FIGURES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".svg", ".pdf", ".eps", ".ps")
_ONNX_TAIL = 2**24  # bytes. The metadata follows the weights.


def kind_of(file: IO[bytes], name: str) -> str | None:
    """Return which of our results a file holds, such as "page", or None if it is not one of them."""
    suffix = PurePath(name).suffix.lower()
    try:
        if suffix in (".html", ".htm"):
            return "page" if f"<footer>{SIGNATURE}".encode() in file.read() else None
        if suffix in _FIGURES:
            return "figure" if SIGNATURE.encode() in file.read() else None
        if suffix in (".csv", ".tsv", ".txt"):
            with io.TextIOWrapper(file, "utf-8-sig", newline="") as text:
                return _kind_of_table(
                    csv.reader(text, delimiter="\t" if suffix == ".tsv" else ",")
                )
        if suffix == ".json":
            return _kind_of_json(json.load(file))
        if suffix == ".onnx":
            file.seek(max(file.seek(0, io.SEEK_END) - _ONNX_TAIL, 0))
            is_ours = re.search(rb'(?s)preprocessing.{2,5}\{"format_version"', file.read())
            return "exported model" if is_ours else None
        return _kind_of_archive(zipfile.ZipFile(file))
    except (ValueError, csv.Error, zipfile.BadZipFile):  # it is not what its suffix says
        return None


def _kind_of_table(rows: Iterator[list[str]]) -> str | None:
    header = next(rows, [])
    if header[:2] in (["file", "class"], ["file", "labels"]) and len(header) > 2:
        # A user's label table may start with the same columns, so each row is looked at.
        has_scores = False
        for row in rows:
            if len(row) != len(header) or not all(map(_SCORE_CELL.fullmatch, row[2:])):
                return None
            has_scores = has_scores or "." in row[2] or row[1].startswith("unreadable: ")
        return PREDICTIONS if has_scores else None
    # The last column counts too, since one that a user has added holds their own work.
    if header[:4] == ["split", "index", "file", "given"] and header[-1] == "suggested_probability":
        return SUSPECT_LABELS
    if header[:3] == ["method", "objective", "view"] and "validation_value" in header:
        return "table of a comparison"
    return None


def _kind_of_json(content: object) -> str | None:
    if not isinstance(content, dict) or "format_version" not in content:
        return None
    return next((kind for kind, keys in _JSON_KEYS.items() if keys <= content.keys()), None)


def _kind_of_archive(archive: zipfile.ZipFile) -> str | None:
    """Return the kind of a file from ``torch.save`` or ``torch.export.save``."""
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    for path, name in members.items():
        if PurePath(path).name == "preprocessing" and b'"format_version"' in archive.read(name):
            return "exported model"
    pickled = archive.read(members["data.pkl"]) if "data.pkl" in members else b""
    for kind, keys in _PICKLED_KEYS.items():
        if all(key in pickled for key in keys):
            return kind
    return None
