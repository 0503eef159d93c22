"""What an objective is told about the classes and the groups, and how users name some of them."""

import difflib
import operator
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fax._data.groups import Overlap, overlap_of
from lightning_fax._data.tally import Tally
from lightning_fax._util import rates
from lightning_fax._util.checks import UsageError

Selection = int | str | Sequence[int | str]
EACH = "each"


class DesignEffects(NamedTuple):
    """How many rows count as one independent sample, where rows belong together.

    Attributes:
        by_class: 1 by K, over all groups.
        by_cell: G by K, within each of the user's groups.
        across_classes: A further factor for values that span classes, where a patient has rows of several.
        negatives: With several labels a sample, the effect among the rows that lack a label.
    """

    by_class: Tensor
    by_cell: Tensor
    across_classes: float
    negatives: float = 1.0


@dataclass(frozen=True)
class Classes:
    """What ``Objective.bind`` was told, and how the data was sampled.

    Attributes:
        group_names: One for each group that is counted, which is a combination where the user's groups overlap.
        design_effects: None where the rows are independent.
        picked: Whether methods are tuned on this data and the best is picked, for which ``confidence`` must allow.
    """

    train_counts: tuple[int, ...] | None = None
    names: tuple[str, ...] | None = None
    sample_size: float | None = None
    group_names: tuple[str, ...] | None = None
    design_effects: DesignEffects | None = None
    picked: bool = False

    @property
    def overlap(self) -> Overlap | None:
        return overlap_of(self.group_names)

    @property
    def user_groups(self) -> tuple[str, ...] | None:
        return self.overlap.names if self.overlap else self.group_names

    @property
    def across_classes(self) -> float:
        return self.design_effects.across_classes if self.design_effects else 1.0

    @property
    def negatives(self) -> float:
        return self.design_effects.negatives if self.design_effects else 1.0

    @property
    def known_sample_size(self) -> float:
        if self.sample_size is None:
            raise UsageError(
                "A constraint with a `confidence` needs the number of samples. Call `bind(sample_size=...)` on the "
                "objective first."
            )
        return self.sample_size

    def trials(self, tally: Tally) -> Tensor:
        """Return how many independent samples each cell of the tally counts as."""
        share = tally.support
        if tally.squared is not None:  # Kish's effective size of a weighted sample
            share = rates.ratio(share**2, tally.squared.support)
        return share * self.known_sample_size / self.rows_per_sample(tally)

    def group_trials(self, tally: Tally) -> Tensor:
        """Return G by 1: how many independent samples each whole group counts as."""
        spread = (
            rates.ratio(tally.support**2, self.trials(tally)).sum(-1, keepdim=True)
            * self.across_classes
        )
        return rates.ratio(tally.support.sum(-1, keepdim=True) ** 2, spread)

    def rows_per_sample(self, tally: Tally) -> Tensor:
        """Return the design effect of each cell of the tally."""
        if self.design_effects is None:
            return tally.support.new_ones(tally.support.shape[-2:])
        by_class, by_cell, *_ = self.design_effects
        return (by_cell if by_cell.shape == tally.support.shape[-2:] else by_class).to(
            tally.support
        )

    def within(self, tally: Tally, group: int) -> "Classes":
        """Return what is known of ``tally.group(group)``."""
        effects = self.rows_per_sample(tally).expand_as(tally.support)[group, None]
        return replace(
            self,
            sample_size=self.known_sample_size * float(tally.sizes[group]),
            design_effects=DesignEffects(effects, effects, self.across_classes, self.negatives),
        )

    def name(self, index: int) -> str:
        return self.names[index] if self.names else f"class {index}"

    def indices(self, selection: Sequence[int | str], num_classes: int) -> list[int]:
        return sorted({_index("class", entry, self.names, num_classes) for entry in selection})

    def group_name(self, index: int) -> str:
        return self.user_groups[index] if self.user_groups else f"group {index}"

    def groups(self, selection: Sequence[int | str], support: Tensor) -> list[int]:
        """Return the chosen groups' indices. Where groups are numbers in the data, a number means that group."""
        if selection == EACH:
            return support.sum(1).nonzero()[:, 0].tolist()
        numbered = self.user_groups and any(
            name.lstrip("-").isdigit() for name in self.user_groups
        )
        entries = map(str, selection) if numbered else selection
        return sorted(
            {_index("group", entry, self.user_groups, len(support)) for entry in entries}
        )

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
            rare = sorted(range(size), key=lambda k: (counts[k] == 0, counts[k], -k))[
                : max(1, size // 10)
            ]
        flags = torch.zeros(size, dtype=torch.bool, device=support.device)
        flags[rare] = True
        return torch.stack([~flags, flags])


def _index(kind: str, entry: int | str, names: Sequence[str] | None, size: int) -> int:
    if not isinstance(entry, str):
        if not 0 <= entry < size:
            raise UsageError(f"There is no {kind} {entry}: indices run from 0 to {size - 1}.")
        return entry
    if names is None:
        raise UsageError(
            f"{kind.title()} {entry!r} is given by name, but the data has no names. Pass `{kind}_names=`."
        )
    matches = [k for k, name in enumerate(names) if name == entry]
    matches = matches or [k for k, name in enumerate(names) if _folded(name) == _folded(entry)]
    if len(matches) > 1:
        raise UsageError(
            f"The name {entry!r} fits the {kind} indices {matches}. Give an index instead."
        )
    if not matches:
        nearest = difflib.get_close_matches(entry, names, n=10, cutoff=0)
        raise UsageError(f"Unknown {kind} name {entry!r}. The nearest names are {nearest}.")
    return matches[0]


def as_selection(
    name: str, selection: Selection | None, kind: str = "class"
) -> tuple[int | str, ...] | None:
    if selection is None:
        return None
    entries = (
        list(selection)
        if isinstance(selection, Iterable) and not isinstance(selection, str)
        else [selection]
    )
    if not entries or not all(
        isinstance(entry, str) or hasattr(entry, "__index__") for entry in entries
    ):
        raise UsageError(
            f"`{name}` must list one or more {kind} indices or names, but is {selection!r}."
        )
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
