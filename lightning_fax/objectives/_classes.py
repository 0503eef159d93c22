"""What an objective is told about the classes, and how users name some of them."""

import difflib
import operator
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_fax._core.checks import UsageError

Selection = int | str | Sequence[int | str]


@dataclass(frozen=True)
class Classes:
    train_counts: tuple[int, ...] | None = None
    names: tuple[str, ...] | None = None
    sample_size: int | None = None

    def name(self, index: int) -> str:
        return self.names[index] if self.names else f"class {index}"

    def indices(self, selection: Sequence[int | str], num_classes: int) -> list[int]:
        return sorted({self._index(entry, num_classes) for entry in selection})

    def head_and_tail(self, tail: Sequence[int | str] | None, confusion: Tensor) -> Tensor:
        """Return two rows of flags. By default, the tail is the rarest tenth of the classes by training count."""
        size = len(confusion)
        if tail is not None:
            rare = self.indices(tail, size)
        elif self.train_counts is None or len(self.train_counts) != size:
            raise UsageError(
                f"Telling head from tail needs a training count for each of the {size} classes. Pass "
                "`train_counts=`, or list the classes as `tail=`."
            )
        else:
            counts = self.train_counts
            rare = sorted(range(size), key=lambda k: (counts[k] == 0, counts[k], -k))[: max(1, size // 10)]
        flags = torch.zeros(size, dtype=torch.bool, device=confusion.device)
        flags[rare] = True
        return torch.stack([~flags, flags])

    def _index(self, entry: int | str, num_classes: int) -> int:
        if not isinstance(entry, str):
            if not 0 <= entry < num_classes:
                raise UsageError(f"There is no class {entry}: indices run from 0 to {num_classes - 1}.")
            return entry
        if self.names is None:
            raise UsageError(f"Class {entry!r} is given by name, but the data has no names. Pass `class_names=`.")
        matches = [k for k, name in enumerate(self.names) if name == entry]
        matches = matches or [k for k, name in enumerate(self.names) if _folded(name) == _folded(entry)]
        if len(matches) > 1:
            raise UsageError(f"The name {entry!r} fits the classes {matches}. Give an index instead.")
        if not matches:
            nearest = difflib.get_close_matches(entry, self.names, n=10, cutoff=0)
            raise UsageError(f"Unknown class name {entry!r}. The nearest names are {nearest}.")
        return matches[0]


def as_selection(name: str, selection: Selection | None) -> tuple[int | str, ...] | None:
    if selection is None:
        return None
    entries = [selection] if isinstance(selection, int | str) else list(selection)
    if not entries or not all(isinstance(entry, str) or hasattr(entry, "__index__") for entry in entries):
        raise UsageError(f"`{name}` must list one or more class indices or names, but is {selection!r}.")
    return tuple(entry if isinstance(entry, str) else operator.index(entry) for entry in entries)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()
