"""Which rows of a split are really held out, and what a reader must be told of the others."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data.marks import Marks
from lightning_fax._data.targets import FOLDS

FEWEST = 2 * FOLDS  # rows that are worth scoring alone
_CAUSES = {
    "training": "also in the training data",
    "keep_together": "with a `keep_together` value of the training data",
    "validation": "also in the validation data, or with one of its `keep_together` values",
    "tuning": "used by an earlier `apply` or SelMix run",
}
_UNSEEDED = (
    "The data's `setup` draws another split each time, so the model may have been trained on the "
    "{} rows, and their scores confirm nothing. Give the split its own seed, as in "
    "`random_split(..., generator=torch.Generator().manual_seed(0))`, and train again. A "
    "command can instead take the config.yaml that the run saved, which has its seed."
)

# By cause, a mask of a split's rows that the model has learned from.
Leaks = dict[str, Tensor]


@dataclass(frozen=True)
class HeldOut:
    """How far the rows of one split were held out.

    Attributes:
        rows: How many labelled rows the split has.
        learned: How many of them the model has learned from, by cause. Each row counts under one cause.
        left_out: How many of those are left out of the scores.
        unseeded: Whether the split changes from one ``setup`` to the next, so that any row may have been learned.
    """

    rows: int = 0
    learned: dict[str, int] = field(default_factory=dict)
    left_out: int = 0
    unseeded: bool = False

    @property
    def confirms(self) -> bool:
        """Whether the rows that are scored can confirm a requirement."""
        return self.left_out == sum(self.learned.values()) and not self.unseeded

    @property
    def scores_training_rows(self) -> bool:
        return self.left_out < sum(self.learned.values()) - self.learned.get("tuning", 0)

    def finding(self, split: str) -> str:
        """Return a sentence with the counts. ``split`` is a word such as "validation"."""
        causes = "; ".join(f"{count:,} {_CAUSES[name]}" for name, count in self.learned.items())
        total = sum(self.learned.values())
        return (
            f"The model has learned from {total:,} of the {self.rows:,} {split} rows ({causes})."
        )

    def notes(self, split: str) -> list[str]:
        notes = [_UNSEEDED.format(split)] if self.unseeded else []
        scored = sum(self.learned.values()) - self.left_out
        if scored:
            notes.append(
                f"{self.finding(split)} Too few others are left, so {scored:,} of them are scored. "
                "These scores are too good, and confirm no requirement. For that, score rows "
                "that the model has not seen, such as the test data."
            )
        elif self.left_out:
            notes.append(f"{self.finding(split)} They are left out of every score.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def leaks_from(training: Marks, rows: Marks, size: int) -> Leaks:
    """Return those of ``size`` rows that the training data has too, or whose patient it has."""
    return {
        "training": training.copies_among(rows, size),
        "keep_together": training.units_among(rows, size),
    }


def joined(*found: Mapping[str, Tensor]) -> Leaks:
    leaks: Leaks = {}
    for masks in found:
        for cause, mask in masks.items():
            leaks[cause] = leaks[cause] | mask if cause in leaks else mask
    return leaks


def rows_to_score(leaks: Leaks, size: int, unseeded: bool = False) -> tuple[Tensor, HeldOut]:
    """Return a mask of the rows to score, and the counts.

    Where too few would be left, the rows that only tuned the model stay in, or else all do.
    """
    is_learned = torch.zeros(size, dtype=torch.bool)
    choices = []
    counts = {}
    for cause in _CAUSES:
        if cause == "tuning":
            choices.append(~is_learned)
        new = leaks.get(cause, is_learned) & ~is_learned
        if new.any():
            counts[cause] = int(new.sum())
            is_learned = is_learned | new
    enough = (kept for kept in (~is_learned, *choices) if kept.sum() >= FEWEST)
    kept = next(enough, torch.ones_like(is_learned))
    return kept, HeldOut(size, counts, size - int(kept.sum()), unseeded)
