"""The counts behind a ``Scores``, and the figures that tables and pages take from them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_fax._data.groups import Groups
from lightning_fax._data.held_out import HeldOut
from lightning_fax._data.tally import Tally
from lightning_fax._data.task import Task
from lightning_fax._util import rates
from lightning_fax.objectives._checks import DEFAULT_CONFIDENCE

# With fewer independent samples than this, the interval of a recall can be wider than 27 points.
THIN = 50
_FLOODED = 0.5  # the share of the samples without a label that get it, from which users are warned


@dataclass(frozen=True)
class Cell:
    """The recall of one class within one group."""

    group: str
    name: str
    group_index: int
    label: int
    recall: float
    support: int
    interval: list[float]
    thin: bool


@dataclass(frozen=True, eq=False)
class ScoreDetails:
    """What the package needs of a ``Scores`` beyond its documented attributes.

    Attributes:
        task: The task, with its classes.
        counts: What ``Task.count`` gave. Each row is counted once, also where the user's groups overlap.
        groups: The groups of the first dimension of ``counts``, if it has one. They have no rows.
        group_values: The objective's value within each of the user's groups.
        design_effects: How many counted predictions are worth one sample, where that is not 1. Its shape is
            (recall, precision, accuracy) by (all rows, then each group) by K. That of accuracy is the same for each
            class.
        runs: The number of seeds whose predictions are counted.
        held_out: The rows that the model has learned from, if any were found, and whether they are left out.
    """

    task: Task
    counts: Tensor
    groups: Groups | None = None
    group_values: tuple[float, ...] = ()
    design_effects: Tensor | None = None
    runs: int = 1
    held_out: HeldOut | None = None

    @cached_property
    def confusion(self) -> Tensor:
        """The counts of all groups together."""
        return self.counts if self.groups is None else self.counts.sum(0)

    @cached_property
    def group_counts(self) -> Tensor | None:
        """The counts of each of the user's groups."""
        return None if self.groups is None else self.groups.add_up(self.counts, 0)

    @property
    def whole(self) -> Tally:
        """The tally of all samples as one group. It holds counts."""
        return self.task.tally(self.confusion)

    @property
    def by_group(self) -> Tally:
        """The tally of each of the user's groups. It holds counts."""
        return self.task.tally(self.counts).by_group(self.groups)

    @property
    def effects(self) -> Tensor:
        """``design_effects``, with ones where there are none."""
        if self.design_effects is not None:
            return self.design_effects
        scopes = 1 if self.groups is None else 1 + len(self.groups.names)
        return torch.ones(3, scopes, len(self.confusion), dtype=torch.float64)

    @property
    def support(self) -> Tensor:
        """Each class's number of rows, however many seeds predicted them."""
        return self.whole.support[0] // self.runs

    @property
    def samples(self) -> Tensor:
        """How many independent samples each class's rows count as."""
        return self.whole.support[0] / self.effects[0, 0]

    @property
    def rows(self) -> int:
        """The number of counted rows. With several labels a sample, those of the label that is known most often."""
        return self.whole.rows

    @property
    def all_known(self) -> bool:
        """Whether all labels are known for as many rows. If not, ``rows`` is only a lower bound."""
        return bool((self.whole.totals == self.rows).all())

    def cells(self) -> list[Cell]:
        """Return the cells that have samples, group by group."""
        if self.groups is None:
            return []
        tally = self.by_group
        present = tally.present
        support = tally.support[present]
        recall = tally.hits[present].double() / support
        samples = support / self.effects[0, 1:][present]
        columns = (
            present.nonzero(),
            recall,
            support // self.runs,
            rates.wilson(recall, samples, DEFAULT_CONFIDENCE),
            samples < THIN,
        )
        return [
            Cell(self.groups.names[g], self.task.name(k), g, k, *figures)
            for (g, k), *figures in zip(*(column.tolist() for column in columns), strict=True)
        ]

    # Each class's rates. One with nothing to divide by is NaN.

    @property
    def recall(self) -> Tensor:
        whole = self.whole
        return whole.hits[0].double() / whole.support[0]

    @property
    def precision(self) -> Tensor:
        whole = self.whole
        return whole.hits[0].double() / whole.predicted[0]

    @property
    def f1(self) -> Tensor:
        whole = self.whole
        return 2 * whole.hits[0].double() / (whole.support + whole.predicted)[0]

    # Figures over all classes

    @property
    def accuracy(self) -> float:
        return int(self.confusion.diagonal(0, -2, -1).sum()) / int(self.confusion.sum())

    @property
    def accuracy_interval(self) -> list[float]:
        # Results of earlier releases have no effect for accuracy, so the classes' largest stands in.
        effects = self.effects[2:] if len(self.effects) > 2 else self.effects
        trials = self.confusion.sum() / effects[:, 0].max()
        return rates.wilson(trials.new_tensor(self.accuracy), trials, DEFAULT_CONFIDENCE).tolist()

    @property
    def mean_recall(self) -> float:
        return float(self.recall.nanmean())

    @property
    def min_recall(self) -> float:
        return float(self.recall.nan_to_num(1).min())

    @property
    def mean_precision(self) -> float:
        """The mean precision of the classes that occur or are predicted."""
        return float(self.precision.nan_to_num()[self.whole.occurs[0]].mean().nan_to_num())

    @property
    def label_means(self) -> dict[str, float]:
        """The figures that sum up several labels a sample, where accuracy says little. Otherwise it is empty."""
        means = {
            "macro_f1": float(self.f1.nanmean().nan_to_num()),
            "micro_f1": float(self.whole.shares(keep_matrices=False).micro_f1),
        }
        return self.task.choose(one_class={}, tags=means)

    @property
    def flooded(self) -> list[int]:
        """The labels that are mostly wrong where they are given, and are given to most samples that lack them."""
        lacking = self.whole.label_tables[0, :, 0]
        is_flooded = (lacking[:, 1] / lacking.sum(1) > _FLOODED) & (self.precision < 0.5)
        return self.task.choose(one_class=[], tags=is_flooded.nonzero()[:, 0].tolist())
