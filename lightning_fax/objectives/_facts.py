"""What an objective needs to know about the data, besides its counts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_fax._data.design_effects import DesignEffects
from lightning_fax._data.groups import Groups
from lightning_fax._data.tally import Tally
from lightning_fax._data.task import OneClass, Task
from lightning_fax._util.checks import UsageError
from lightning_fax._util.rates import ratio
from lightning_fax.objectives._classes import EACH, index_of


@dataclass(frozen=True)
class Facts:
    """The classes and the groups of some data, and how it was sampled. What is not known is None.

    Attributes:
        task: The task, with the classes' names.
        groups: The groups, without rows.
        train_counts: Each class's number of training samples.
        sample_size: The number of rows behind a tally.
        design_effects: How many rows count as one sample, where rows belong together.
        picked: Whether methods are tuned on this data and the best is picked, for which ``confidence`` must allow.
        refitted: Whether the classifier is one of several that got new weights, and not only offsets.
        in_search: Whether offsets are being chosen on these very rows.
        with_margins: Whether a requirement's bound must meet its level. Otherwise its observed value is enough.
    """

    task: Task = field(default_factory=OneClass)
    groups: Groups | None = None
    train_counts: tuple[int, ...] | None = None
    sample_size: float | None = None
    design_effects: DesignEffects | None = None
    picked: bool = False
    refitted: bool = False
    in_search: bool = False
    with_margins: bool = True

    def told(
        self,
        train_counts: Iterable[int] | None = None,
        class_names: Iterable[str] | None = None,
        sample_size: int | None = None,
        group_names: Iterable[str] | None = None,
    ) -> "Facts":
        """Return these facts with the arguments of ``Objective.bind``. What is not given stays as it is."""
        facts = self
        if train_counts is not None:
            facts = replace(facts, train_counts=tuple(map(int, train_counts)))
        if class_names is not None:
            names = tuple(class_names)
            facts = replace(facts, task=self.task.with_classes(len(names), names))
        if sample_size is not None:
            facts = replace(facts, sample_size=sample_size)
        if group_names is not None:
            facts = replace(facts, groups=Groups.from_keys(map(str, group_names)))
        return facts

    def filled_from(self, other: "Facts") -> "Facts":
        """Return these facts, with those of ``other`` in the place of missing names and counts."""
        task = self.task
        names = other.task.class_names
        if names is not None and task.class_names is None:
            task = task.with_classes(task.num_classes or len(names), names)
        return replace(
            self,
            task=task,
            groups=self.groups or other.groups,
            train_counts=self.train_counts or other.train_counts,
            sample_size=other.sample_size if self.sample_size is None else self.sample_size,
        )

    # Classes and groups

    def class_name(self, index: int) -> str:
        names = self.task.class_names or ()
        return names[index] if 0 <= index < len(names) else f"class {index}"

    def class_indices(self, selection: Sequence[int | str], size: int) -> list[int]:
        """Return the sorted indices of the chosen classes, of which there are ``size`` in all."""
        names = self.task.class_names
        return sorted({index_of("class", entry, names, size) for entry in selection})

    @property
    def group_names(self) -> tuple[str, ...] | None:
        return self.groups.names if self.groups else None

    def group_indices(self, selection: Sequence[int | str] | None, tally: Tally) -> list[int]:
        """Return the sorted indices of the chosen groups. By default, those are all that have samples."""
        if selection is None or selection == EACH:
            return tally.support.sum(1).nonzero()[:, 0].tolist()
        names = self.group_names
        # Where the groups are numbers in the data, a number means that group and is no index.
        if any(name.lstrip("-").isdigit() for name in names or ()):
            selection = [str(entry) for entry in selection]
        return sorted({index_of("group", entry, names, len(tally.support)) for entry in selection})

    def head_and_tail(self, tail: Sequence[int | str] | None, tally: Tally) -> Tensor:
        """Return a mask of the head classes and one of the tail, which by default is the rarest tenth in training."""
        size = tally.size
        counts = self.train_counts
        if tail is not None:
            rare = self.class_indices(tail, size)
        elif counts is None or len(counts) != size:
            raise UsageError(
                f"Telling head from tail needs a training count for each of the {size} classes. "
                "Pass `train_counts=`, or list the classes as `tail=`."
            )
        else:
            by_rarity = sorted(range(size), key=lambda k: (counts[k] == 0, counts[k], -k))
            rare = by_rarity[: max(1, size // 10)]
        is_tail = torch.zeros(size, dtype=torch.bool, device=tally.support.device)
        is_tail[rare] = True
        return torch.stack([~is_tail, is_tail])

    # The number of independent samples behind a rate

    @property
    def known_sample_size(self) -> float:
        if self.sample_size is None:
            raise UsageError(
                "A constraint with a `confidence` needs the number of samples. Call "
                "`bind(sample_size=...)` on the objective first."
            )
        return self.sample_size

    def effects(self, tally: Tally) -> DesignEffects:
        """Return the design effects, with an entry in ``by_cell`` for each cell of the tally."""
        shape = tally.support.shape[-2:]
        if self.design_effects is None:
            ones = tally.support.new_ones(shape)
            return DesignEffects(ones, ones)
        by_class, by_cell, across_classes, negatives = self.design_effects
        if by_cell.shape != shape:  # the groups are pooled
            by_cell = by_class.expand(shape)
        return DesignEffects(by_class, by_cell.to(tally.support), across_classes, negatives)

    def trials(self, tally: Tally) -> Tensor:
        """Return how many independent samples each cell of the tally counts as."""
        share = tally.support
        if tally.squared is not None:  # Kish's effective size of a weighted sample
            share = ratio(share**2, tally.squared.support)
        return share * self.known_sample_size / self.effects(tally).by_cell

    def group_trials(self, tally: Tally) -> Tensor:
        """Return how many independent samples each whole group counts as, as a column."""
        spread = ratio(tally.support**2, self.trials(tally)).sum(-1, keepdim=True)
        sizes = tally.support.sum(-1, keepdim=True)
        return ratio(sizes**2, spread * self.effects(tally).across_classes)

    def within(self, tally: Tally, group: int) -> "Facts":
        """Return the facts of ``tally.group(group)``."""
        _, by_cell, across_classes, negatives = self.effects(tally)
        own = by_cell[group, None]
        return replace(
            self,
            sample_size=self.known_sample_size * float(tally.sizes[group]),
            design_effects=DesignEffects(own, own, across_classes, negatives),
        )


NO_FACTS = Facts()
