"""A model's scores on the views of one data set, and what they say of the shortcut."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from torch import Tensor

from lightning_fax._scoring.scores import Scores
from lightning_fax._util.text import plain, table

VIEWS = {
    "full": "as they are",
    "focused": "without what the focus removes",
    "swapped": "with that part from another sample",
}
_GRADES = ((0.1, "hardly leans"), (0.3, "leans somewhat"), (float("inf"), "leans heavily"))


class Reliance(NamedTuple):
    """How the predictions change on the samples that a view alters. A rare word alters few, and may decide them all."""

    samples: int
    changed: float
    by_chance: (
        float  # the share that would change if the new predictions were unrelated to the old
    )

    @classmethod
    def of(cls, before: Tensor, after: Tensor) -> "Reliance":
        if len(before) == 0:
            return cls(0, 0.0, 0.0)
        if (
            before.ndim == 2
        ):  # several labels a sample: the shares are of the labels that either view gives
            old, new = before.double().mean(0), after.double().mean(0)
            given, changed = (
                float((old + new).sum()) or 1.0,
                float((before != after).sum()) / len(before),
            )
            return cls(
                len(before), changed / given, float((old + new - 2 * old * new).sum()) / given
            )
        size = int(max(before.max(), after.max())) + 1
        old, new = (
            found.bincount(minlength=size).double() / len(found) for found in (before, after)
        )
        return cls(len(before), float((before != after).double().mean()), 1 - float(old @ new))


class ViewScores(dict[str, Scores]):
    """A dict from a view's name to its ``Scores``. It prints as a table, with a verdict in words."""

    _reliance: Mapping[str, Reliance] = MappingProxyType(
        {}
    )  # pickles of earlier releases have none

    def __init__(
        self,
        scores: Mapping[str, Scores],
        changed: Mapping[str, float],
        reliance: Mapping[str, Reliance] | None = None,
    ) -> None:
        """``changed`` has, for a view, the share of its predictions that differ from those on full inputs."""
        super().__init__(scores)
        self._changed, self._reliance = dict(changed), dict(reliance or {})

    def __str__(self) -> str:
        title = plain(next(iter(self.values())).objective, 40)
        rows = [
            [
                f"{name}: {VIEWS.get(name, '')}",
                f"{scores.value:.3f}",
                f"{scores.recall.nan_to_num(1).min():.3f}",
                f"{self._changed[name]:.1%}" if name in self._changed else "-",
            ]
            for name, scores in self.items()
        ]
        worst = "worst label" if next(iter(self.values())).multilabel else "worst class"
        return "\n".join(
            [table(["inputs", title, worst, "predictions changed"], rows), *self._verdict()]
        )

    def _verdict(self) -> list[str]:
        lines, view = [], "swapped" if "swapped" in self else "focused"
        # The scores can be equal by chance, so go by the predictions, against what unrelated ones would give.
        if (found := self._reliance_in(view)) and found.samples:
            grade = next(
                words
                for limit, words in _GRADES
                if found.changed <= limit * max(found.by_chance, 1e-9)
            )
            how = "Swapping" if view == "swapped" else "Removing"
            lines.append(
                f"The model {grade} on what the focus removes. {how} it alters {found.samples:,} samples, and changes "
                f"{found.changed:.0%} of their predictions (unrelated ones would differ in {found.by_chance:.0%})."
            )
        if view != "swapped":
            return [
                *lines,
                'For the score where that part is unrelated to the class, add "swapped" to `views`.',
            ]
        lowest = min(self[name].value for name in ("swapped", "full") if name in self)
        lines.append(
            f"Expect {'about' if 'full' in self else 'at most'} {lowest:.3f} where that part is unrelated to the "
            "class. A shortcut that the focus leaves in is not seen."
        )
        if lowest < self["swapped"].value:
            lines.append(
                "That is the full score, the lower of the two: swapped samples can flatter a model."
            )
        return lines

    def _reliance_in(self, view: str) -> Reliance | None:
        if view in self._reliance or view not in self._changed or "full" not in self:
            return self._reliance.get(view)
        old, new = (
            self[name].confusion.sum(0).double() for name in ("full", view)
        )  # an old pickle counts all samples
        return Reliance(
            int(old.sum()), self._changed[view], 1 - float(old @ new / old.sum() / new.sum())
        )
