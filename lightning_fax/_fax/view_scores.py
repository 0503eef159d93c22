"""A model's scores on the views of one data set, and how much its predictions depend on the shortcut."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from lightning_fax._data.task import Task
from lightning_fax._scoring.scores import Scores
from lightning_fax._stored import migrated, stamped

# A grade ends where the changed predictions reach this share of what chance would change.
_GRADE_LIMITS = (0.1, 0.3)
_GRADES = ("hardly leans", "leans somewhat", "leans heavily")
_FEW = 0.1  # of the samples


@dataclass(frozen=True)
class Reliance:
    """How the predictions of some samples change from the full view to another.

    The shares are of the predicted classes. With several labels a sample, those are the labels that either view gives.

    Attributes:
        samples: The number of samples.
        changed: The share that changes.
        by_chance: The share that would change if the new predictions were unrelated to the old.
    """

    samples: int
    changed: float
    by_chance: float

    @classmethod
    def of(cls, task: Task, before: Tensor, after: Tensor) -> "Reliance":
        samples = len(before)
        old_counts = task.class_counts(before)
        new_counts = task.class_counts(after)
        total = int(old_counts.sum() + new_counts.sum())
        if total == 0:
            return cls(samples, 0.0, 0.0)
        # A class that both views predict for a sample is in the total twice.
        shared = 2 * int(task.at(after, *task.occurrences(before)).sum())
        shared_by_chance = 2 * int(old_counts @ new_counts) / samples
        return cls(samples, (total - shared) / total, (total - shared_by_chance) / total)

    @property
    def grade(self) -> int:
        """How much the model leans on the shortcut: 0 for hardly, 1 for somewhat and 2 for heavily."""
        return sum(self.changed > limit * max(self.by_chance, 1e-9) for limit in _GRADE_LIMITS)

    def describe(self, action: str, tried: int, samples: str = "samples") -> str:
        """Return the verdict on the altered samples among ``tried``. ``action`` is "Swapping" or "Removing"."""
        if self.grade == 0 and self.samples < _FEW * tried:
            # A focus on the wrong place leaves the shortcut alone, and must not read as a success.
            return (
                f"The focus may miss the shortcut. {action} the part that it hides alters only "
                f"{self.samples:,} of {tried:,} {samples}, and changes {self.changed:.0%} of "
                "their predictions. If the shortcut is in more samples than that, correct the "
                "focus, or let `audit` look for one."
            )
        return (
            f"The model {_GRADES[self.grade]} on what the focus removes. {action} it alters "
            f"{self.samples:,} {samples}, and changes {self.changed:.0%} of their predictions "
            f"(a random guess would change {self.by_chance:.0%})."
        )


@dataclass(frozen=True)
class ViewDetails:
    """How each view's predictions differ from those on full inputs.

    Attributes:
        changed: By view, the share of all predictions that change.
        reliance: By view, the same for the samples that it alters. A rare word alters few, and may decide them all.
    """

    changed: dict[str, float]
    reliance: dict[str, Reliance]


class ViewScores(dict[str, Scores]):
    """A dict from a view's name to its ``Scores``. It prints as a table, with a verdict in words."""

    def __init__(self, scores: Mapping[str, Scores], details: ViewDetails) -> None:
        super().__init__(scores)
        self.details = details

    def __str__(self) -> str:
        from lightning_fax._render import views

        return views.text(self)

    def __getstate__(self) -> dict[str, Any]:
        return stamped(asdict(self.details))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state = migrated("ViewScores", stored)
        reliance = {view: Reliance(**entry) for view, entry in state["reliance"].items()}
        self.details = ViewDetails(state["changed"], reliance)
