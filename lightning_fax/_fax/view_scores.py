"""A model's scores on the views of one data set, and what they say of the shortcut."""

from collections.abc import Mapping

from torch import Tensor

from lightning_fax._analysis.reports import Scores
from lightning_fax._core.tables import plain, table

VIEWS = {
    "full": "as they are",
    "focused": "without what the focus removes",
    "swapped": "with that part from another sample",
}
_GRADES = ((0.1, "hardly leans"), (0.3, "leans somewhat"), (float("inf"), "leans heavily"))


class ViewScores(dict[str, Scores]):
    """A dict from a view's name to its ``Scores``. It prints as a table, with a verdict in words."""

    def __init__(self, scores: Mapping[str, Scores], changed: Mapping[str, float]) -> None:
        """``changed`` has, for a view, the share of its predictions that differ from those on full inputs."""
        super().__init__(scores)
        self._changed = dict(changed)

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
        return "\n".join([table(["inputs", title, "worst class", "predictions changed"], rows), *self._verdict()])

    def _verdict(self) -> list[str]:
        lines, view = [], "swapped" if "swapped" in self else "focused"
        if view in self._changed and "full" in self:
            # The scores can be equal by chance, so go by the predictions, against what unrelated ones would give.
            by_chance = 1 - float(_shares(self["full"]) @ _shares(self[view]))
            grade = next(words for limit, words in _GRADES if self._changed[view] <= limit * max(by_chance, 1e-9))
            how = "swapping" if view == "swapped" else "removing"
            lines.append(
                f"The model {grade} on what the focus removes: {how} it changes {self._changed[view]:.0%} of the "
                f"predictions (unrelated ones would differ in {by_chance:.0%})."
            )
        if view == "swapped":
            lines.append(
                f"Expect about {self[view].value:.3f} where that part says nothing of the class. A shortcut that the "
                "focus leaves in is not seen."
            )
        else:
            lines.append('For the score where that part says nothing of the class, add "swapped" to `views`.')
        return lines


def _shares(scores: Scores) -> Tensor:
    predicted = scores.confusion.sum(0).double()
    return predicted / predicted.sum()
