"""What an objective is told about the classes and the groups, and how users name some of them."""

import difflib
import operator
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_fax._core.checks import UsageError

Selection = int | str | Sequence[int | str]
EACH = "each"


@dataclass(frozen=True)
class Classes:
    train_counts: tuple[int, ...] | None = None
    names: tuple[str, ...] | None = None
    sample_size: int | None = None
    group_names: tuple[str, ...] | None = None

    def name(self, index: int) -> str:
        return self.names[index] if self.names else f"class {index}"

    def indices(self, selection: Sequence[int | str], num_classes: int) -> list[int]:
        return sorted({_index("class", entry, self.names, num_classes) for entry in selection})

    def group_name(self, index: int) -> str:
        return self.group_names[index] if self.group_names else f"group {index}"

    def groups(self, selection: Sequence[int | str], support: Tensor) -> list[int]:
        """Return the chosen groups' indices. Where groups are numbers in the data, a number means that group."""
        if selection == EACH:
            return support.sum(1).nonzero()[:, 0].tolist()
        numbered = self.group_names and any(name.lstrip("-").isdigit() for name in self.group_names)
        entries = map(str, selection) if numbered else selection
        return sorted({_index("group", entry, self.group_names, len(support)) for entry in entries})

    def head_and_tail(self, tail: Sequence[int | str] | None, support: Tensor) -> Tensor:
        """Return two rows of flags. By default, the tail is the rarest tenth of the classes by training count."""
        size = support.shape[-1]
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
        flags = torch.zeros(size, dtype=torch.bool, device=support.device)
        flags[rare] = True
        return torch.stack([~flags, flags])


def _index(kind: str, entry: int | str, names: Sequence[str] | None, size: int) -> int:
    if not isinstance(entry, str):
        if not 0 <= entry < size:
            raise UsageError(f"There is no {kind} {entry}: indices run from 0 to {size - 1}.")
        return entry
    if names is None:
        raise UsageError(f"{kind.title()} {entry!r} is given by name, but the data has no names. Pass `{kind}_names=`.")
    matches = [k for k, name in enumerate(names) if name == entry]
    matches = matches or [k for k, name in enumerate(names) if _folded(name) == _folded(entry)]
    if len(matches) > 1:
        raise UsageError(f"The name {entry!r} fits the {kind} indices {matches}. Give an index instead.")
    if not matches:
        nearest = difflib.get_close_matches(entry, names, n=10, cutoff=0)
        raise UsageError(f"Unknown {kind} name {entry!r}. The nearest names are {nearest}.")
    return matches[0]


def as_selection(name: str, selection: Selection | None, kind: str = "class") -> tuple[int | str, ...] | None:
    if selection is None:
        return None
    entries = list(selection) if isinstance(selection, Iterable) and not isinstance(selection, str) else [selection]
    if not entries or not all(isinstance(entry, str) or hasattr(entry, "__index__") for entry in entries):
        raise UsageError(f"`{name}` must list one or more {kind} indices or names, but is {selection!r}.")
    return tuple(entry if isinstance(entry, str) else operator.index(entry) for entry in entries)


def as_groups(selection: Selection | None) -> Sequence[int | str] | None:
    """A group that is itself called "each" is named in a list."""
    return (
        EACH
        if isinstance(selection, str) and _folded(selection) == EACH
        else as_selection("groups", selection, "group")
    )


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()
