"""The sizes past which we refuse to start."""

import ctypes
import math
import sys
from typing import Any

import psutil

from lightning_fax._util.checks import UsageError

MAX_CLASSES = 25_000
MAX_POOL = 100_000_000
_BYTES_A_PAIR = 80  # ten K by K tables of 8-byte numbers are alive at a round's peak
_USABLE_SHARE = 0.8


def check_classes(num_classes: int, what: str = "classes") -> None:
    way_out = "Merge rare classes, or fine-tune a head over fewer of them."
    if num_classes > MAX_CLASSES:
        raise UsageError(
            f"There are {num_classes:,} {what}, and the limit is {MAX_CLASSES:,}. {way_out}"
        )
    check_memory(
        _BYTES_A_PAIR * num_classes**2, f"The pair tables of {num_classes:,} {what}", way_out
    )


def size_of(loader: Any) -> float:
    """Return the number of samples behind a loader, or infinity where it does not say."""
    dataset: Any = getattr(loader, "dataset", None)
    return len(dataset) if hasattr(dataset, "__len__") else math.inf


def check_pool(size: int) -> None:
    if size == 0:
        raise UsageError("The unlabeled pool is empty. Give it samples, or leave `unlabeled` out.")
    if size > MAX_POOL:
        raise UsageError(
            f"The unlabeled pool has {size:,} samples, and the limit is {MAX_POOL:,}. Pass a "
            "Subset of it."
        )


def check_memory(needed: int, what: str, way_out: str) -> None:
    usable = _USABLE_SHARE * psutil.virtual_memory().available
    if needed > usable:
        raise UsageError(
            f"{what} would take {needed / 1e9:,.1f} GB of memory, and {usable / 1e9:,.1f} GB is "
            f"free. {way_out}"
        )


def return_freed_memory() -> None:
    """Give freed memory back to the system. glibc keeps blocks of up to 32 MB, and often cannot use them again."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
