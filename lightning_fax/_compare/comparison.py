"""Several ways to a classifier, side by side."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from lightning_fax._compare.outcome import Outcome
from lightning_fax._compare.rule import Rule
from lightning_fax._compare.verdicts import verdict_by_requirement
from lightning_fax._render import comparison as render
from lightning_fax._render.page import write
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.checks import UsageError, choice, format_version
from lightning_fax._util.files import AnyPath, atomic_write

_FORMAT_VERSION = 3


@dataclass(frozen=True)
class Comparison:
    """What ``compare``, ``compare_outputs`` or ``compare_focus`` found. It prints as a summary and a table.

    Attributes:
        validation: Each method's scores on validation rows that it did not learn from. The first is the reference.
        test: Each method's scores on test data, where there is some. They never influence ``best``.
        best: The method with the highest validation value, of those that meet the requirements or else come nearest.
            Of equals, it is the most accurate.
        estimate: The objective to expect from ``best`` on new data. It allows for the luck in picking the best of
            several. It is None in a comparison that was stored with format version 1.
        tied: The other methods that the validation data cannot tell from the best, at 95%.
        intervals: The 95% interval of each validation value.
        floors_met: Whether each method's final model meets the requirements on the validation data, as they were
            written. It is empty without requirements.
        verdicts: For each method, whether its requirements are "holds", "not confirmed" or "missed" on the
            validation data.
        refer: The share of cases to send to a person. All scores describe the cases that are kept.
        seconds: What each method took.
        view: The view of the data that the scores describe, where a focus gives several.
        views: For each other view, each method's validation scores.
        notes: What else to know, such as a method that was left out.
        offsets: For each method that only adds a number to each class's logit, those numbers. With several labels a
            sample, a label's threshold is minus its offset.

    Examples:
        >>> import torch
        >>> from lightning_fax import Outputs, compare_outputs
        >>> labels = torch.arange(400) % 2
        >>> comparison = compare_outputs(Outputs(labels, logits=4.0 * labels - 5))
        >>> comparison.best, comparison.validation["as_is"].value, comparison.validation["offsets"].value
        ('offsets', 0.5, 1.0)
    """

    validation: dict[str, Scores]
    test: dict[str, Scores]
    best: str
    tied: tuple[str, ...]
    intervals: dict[str, tuple[float, float]]
    floors_met: dict[str, bool]
    seconds: dict[str, float] = field(compare=False)
    view: str | None = None
    views: dict[str, dict[str, Scores]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    offsets: dict[str, tuple[float, ...]] = field(default_factory=dict)
    _apply: Callable[[nn.Module, str], None] | None = field(default=None, compare=False)
    estimate: float | None = field(default=None, kw_only=True)
    verdicts: dict[str, str] = field(default_factory=dict, kw_only=True)
    refer: float = field(default=0.0, kw_only=True)
    _final: Scores | None = field(
        default=None, compare=False, kw_only=True
    )  # of the best method's final model
    _outcome: Outcome | None = field(default=None, compare=False, kw_only=True)
    _details: dict[str, Any] = field(
        default_factory=dict, compare=False, kw_only=True
    )  # plain values, for the page

    def __post_init__(self) -> None:
        if (
            self.floors_met and not self.verdicts
        ):  # format version 1 says only whether they were met
            verdicts = {
                name: "not confirmed" if met else "missed" for name, met in self.floors_met.items()
            }
            object.__setattr__(self, "verdicts", verdicts)

    @property
    def requirements(self) -> dict[str, str]:
        """The best method's verdict on each requirement, such as ``{"precision of joy": "holds"}``.

        With several labels a sample, this tells the labels that can be shipped from those that cannot. As in
        ``verdicts``, "holds" needs the agreement of validation rows that the method had not seen.
        """
        unseen = self.validation[self.best]
        return verdict_by_requirement(unseen, self._final or unseen)

    def apply(self, model: nn.Module, method: str | None = None) -> Rule | None:
        """Change ``model`` in place into what a method made of it.

        After ``compare``, only the head changes. The model then predicts some validation rows, among them those
        nearest the new decision boundary. If a class differs from what was scored, the model is restored.

        Args:
            model: The model that was compared. After ``compare_focus``, a new one.
            method: By default, the best.

        Returns:
            The ``Rule`` for the changed model's logits, which adds calibrated probabilities and referrals. After
            ``compare_focus`` it is None; call ``compare`` on the trained model to get one.

        Raises:
            ValueError: If the model cannot be made to predict as was scored. It is then not modified, and ``rule``
                still works.
        """
        method = self._method(method)
        if self._apply is None and self._outcome is not None:
            raise UsageError(
                "Saved outputs were compared, so there is no model to change. Use `rule()` instead."
            )
        if self._apply is None:
            raise UsageError(_NO_WEIGHTS)
        self._apply(model, method)
        return self._outcome.rule(method, applied=True) if self._outcome else None

    def rule(self, method: str | None = None) -> Rule:
        """Return the decision rule of a method, for the outputs of the model as it was compared.

        The model needs no change, so this also serves models that ``apply`` refuses.

        Args:
            method: By default, the best.

        Returns:
            A rule that takes logits if the method only adds offsets, and features if it fits a new head.

        Raises:
            ValueError: If this comparison was stored, or comes from ``compare_focus``.
        """
        if self._outcome is None:
            of_runs = "`compare_focus` keeps no logits. Apply a run, and call `compare` on that model for a rule."
            raise UsageError(of_runs if self._apply else _NO_WEIGHTS)
        return self._outcome.rule(self._method(method))

    def save(self, path: AnyPath) -> None:
        """Write the comparison to a file. It holds scores, and no weights.

        Args:
            path: An ``.html`` file for a page, a ``.json`` file for everything, or a ``.csv`` file for the table.

        Raises:
            ValueError: If the suffix is another, or the file cannot be written.
        """
        writers: dict[str, Callable[[Path], Any]] = {
            ".html": lambda file: write(render.page(self), file),
            ".json": lambda file: file.write_text(
                json.dumps(self.to_dict(), allow_nan=False), "utf-8"
            ),
            ".csv": lambda file: render.write_csv(self, file),
        }
        if (suffix := Path(path).suffix.lower()) not in writers:
            raise UsageError(
                f"The suffix gives the format, so {path} must end in one of {', '.join(writers)}."
            )
        with atomic_write(path) as draft:
            writers[suffix](draft)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, fit for JSON."""

        def stored(scores: Mapping[str, Scores]) -> dict[str, Any]:
            return {name: entry.to_dict() for name, entry in scores.items()}

        return {
            "format_version": _FORMAT_VERSION,
            "best": self.best,
            "estimate": self.estimate,
            "tied": list(self.tied),
            "intervals": {name: list(ends) for name, ends in self.intervals.items()},
            "floors_met": dict(self.floors_met),
            "verdicts": dict(self.verdicts),
            **(
                {"requirements": self.requirements}
                if self.validation[self.best].multilabel
                else {}
            ),
            "refer": self.refer,
            "seconds": dict(self.seconds),
            "notes": list(self.notes),
            "offsets": {name: list(values) for name, values in self.offsets.items()},
            "view": self.view,
            "validation": stored(self.validation),
            "test": stored(self.test),
            "views": {view: stored(scores) for view, scores in self.views.items()},
            "final": self._final and self._final.to_dict(),
            "details": self._all_details(),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Comparison":
        """Open what ``to_dict`` returned, in this release or an earlier one. It has no weights to ``apply``."""
        format_version("Comparison", stored, _FORMAT_VERSION)

        def opened(scores: Mapping[str, Any]) -> dict[str, Scores]:
            return {name: Scores.from_dict(entry) for name, entry in scores.items()}

        return cls(
            opened(stored["validation"]),
            opened(stored["test"]),
            stored["best"],
            tuple(stored["tied"]),
            {name: (low, high) for name, (low, high) in stored["intervals"].items()},
            dict(stored["floors_met"]),
            dict(stored["seconds"]),
            stored["view"],
            {view: opened(scores) for view, scores in stored["views"].items()},
            tuple(stored["notes"]),
            {name: tuple(values) for name, values in stored["offsets"].items()},
            estimate=stored.get("estimate"),  # format version 1 has none of these
            verdicts=dict(stored.get("verdicts", {})),
            refer=stored.get("refer", 0.0),
            _final=Scores.from_dict(stored["final"]) if stored.get("final") else None,
            _details=dict(stored.get("details", {})),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_apply": None, "_outcome": None, "_details": self._all_details()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"verdicts": {}, "_details": {}, **state})
        self.__post_init__()

    def __repr__(self) -> str:
        return render.text(self)

    def _repr_html_(self) -> str:
        return render.notebook_html(self)

    def _detail(self, name: str) -> Any:
        """Return a figure that takes some work, and so is computed only when it is shown, or None."""
        if name not in self._details and self._outcome is not None and name in Outcome.DETAILS:
            self._details[name] = getattr(self._outcome, name)()
        return self._details.get(name)

    def _all_details(self) -> dict[str, Any]:
        return {**self._details, **{name: self._detail(name) for name in Outcome.DETAILS}}

    def _method(self, method: str | None) -> str:
        if method is None or method in self.validation:
            return method or self.best
        return choice("method", method, self.validation)


_NO_WEIGHTS = (
    "A saved or pickled Comparison holds scores and no weights. Call `apply` or `rule` on the one that `compare` "
    "returned, and save the model or the rule."
)
