"""Several ways to a classifier, side by side."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lightning_fax._compare.decisions import calibration_figure, referral_curve, rule_of
from lightning_fax._compare.problem import Problem
from lightning_fax._compare.rule import Rule
from lightning_fax._compare.trials import Trial
from lightning_fax._model.installing import Installer
from lightning_fax._scoring.scores import Scores
from lightning_fax._stored import as_json, migrated, save, stamped
from lightning_fax._util.checks import UsageError, choice
from lightning_fax._util.files import AnyPath

# These figures take some work, so they are computed only when they are shown or stored.
_LATE_FIGURES = {"calibration": calibration_figure, "referral_curve": referral_curve}
_NO_WEIGHTS = (
    "A saved or pickled Comparison holds scores and no weights. Call `apply` or `rule` on the one "
    "that `compare` returned, and save the model or the rule."
)
_NO_MODEL = "Saved outputs were compared, so there is no model to change. Use `rule()` instead."
_NO_LOGITS = (
    "`compare_focus` keeps no logits. Apply a run, and call `compare` on that model for a rule."
)


@dataclass(frozen=True)
class ComparisonDetails:
    """What a ``Comparison`` holds beyond its documented attributes. Only ``figures`` are stored.

    Attributes:
        best: The name of the best method.
        figures: Plain values for the summary and the page. Read them with ``figure``.
        install: Changes a model into what a method made of it.
        problem: The rows that the remedies worked on.
        trials: What each of those remedies made.
        installer: Knows the model that those remedies are for, and which of them it now holds.
    """

    best: str = ""
    figures: dict[str, Any] = field(default_factory=dict)
    install: Callable[[nn.Module, str], None] | None = None
    problem: Problem | None = None
    trials: Mapping[str, Trial] = field(default_factory=dict)
    installer: Installer | None = None

    def figure(self, name: str) -> Any:
        """Return one of the figures, or None if this comparison has none of that name."""
        if name in _LATE_FIGURES and name not in self.figures and self.problem is not None:
            self.figures[name] = _LATE_FIGURES[name](self.problem, self.trials[self.best])
        return self.figures.get(name)

    def best_logits(self, split: str) -> Tensor:
        """Return the best remedy's logits on "test", or its out-of-fold logits on "validation"."""
        assert self.problem is not None
        test = self.problem.splits.test
        trial = self.trials[self.best]
        return trial.head.logits(test) if split == "test" and test else trial.out_of_fold


@dataclass(frozen=True)
class Comparison:
    """What ``compare``, ``compare_outputs`` or ``compare_focus`` found. It prints as a summary and a table.

    Attributes:
        validation: Each method's scores on validation rows that it did not learn from. Offsets that a requirement
            decides are those of the final rule. The first method is the reference.
        test: Each method's scores on test data, where there is some. They never influence ``best``.
        best: The method with the highest validation value, of those that meet the requirements or else come nearest.
            Of equals, it is the most accurate.
        estimate: The objective to expect from ``best`` on new data. It allows for the luck in picking the best of
            several. It is None in a comparison that was stored with format version 1.
        tied: The other methods that the validation data cannot tell from the best, at 95%.
        intervals: The 95% interval of each validation value.
        floors_met: Whether each method meets the requirements on the validation data, as they were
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
    estimate: float | None = field(default=None, kw_only=True)
    verdicts: dict[str, str] = field(default_factory=dict, kw_only=True)
    refer: float = field(default=0.0, kw_only=True)
    details: ComparisonDetails = field(
        default_factory=ComparisonDetails, compare=False, kw_only=True
    )

    @property
    def requirements(self) -> dict[str, str]:
        """The best method's verdict on each requirement, such as ``{"precision of joy": "holds"}``.

        With several labels a sample, this tells the labels whose requirements hold from the others.
        """
        checks = self.validation[self.best].constraints
        stored = self.details.figure("requirements")  # by a release that judged them otherwise
        return stored or {check.subject: check.verdict for check in checks}

    def apply(self, model: nn.Module, method: str | None = None) -> Rule | None:
        """Change ``model`` in place into what a method made of it.

        After ``compare``, only the head changes. The model then predicts some validation rows, among them those
        nearest the new decision boundary. If a class differs from what was scored, or ``test_step`` or
        ``predict_step`` does not follow, the model is restored. The average that ``WeightAveraging`` keeps becomes the
        changed model, so that ``Trainer.save_checkpoint`` saves that.

        Args:
            model: The model that was compared. After ``compare_focus``, a new one.
            method: By default, the best.

        Returns:
            The ``Rule`` for the changed model's outputs, which adds calibrated probabilities and referrals. After
            ``compare_focus`` it is None; call ``compare`` on the trained model to get one.

        Raises:
            ValueError: If the model cannot be made to predict as was scored. It is then not modified, and ``rule``
                still works.
        """
        method = self._method(method)
        details = self.details
        if details.install is None:
            raise UsageError(_NO_WEIGHTS if details.problem is None else _NO_MODEL)
        details.install(model, method)
        if details.problem is None:
            return None
        facts = details.installer.facts if details.installer else None
        trial = details.trials[method]
        present = None if method == "as_is" else trial.head
        return rule_of(details.problem, method, trial, present, facts)

    def rule(self, method: str | None = None) -> Rule:
        """Return the decision rule of a method, for the outputs of the model that was compared, as it is now.

        The model needs no change, so this also serves models that ``apply`` refuses. Once ``apply`` has changed
        that model, the rule is for the changed one.

        Args:
            method: By default, the best.

        Returns:
            A rule that takes the model's logits or probabilities if the method only adds offsets or is the one that
            was applied, and otherwise its features.

        Raises:
            ValueError: If this comparison was stored, or comes from ``compare_focus``.
        """
        details = self.details
        if details.problem is None:
            raise UsageError(_NO_WEIGHTS if details.install is None else _NO_LOGITS)
        method = self._method(method)
        installer = details.installer
        if installer is None:
            return rule_of(details.problem, method, details.trials[method])
        return rule_of(
            details.problem, method, details.trials[method], installer.present, installer.facts
        )

    def save(self, path: AnyPath) -> None:
        """Write the comparison to a file. It holds scores, and no weights.

        Args:
            path: An ``.html`` file for a page, a ``.json`` file for everything, or a ``.csv`` file for the table.

        Raises:
            ValueError: If the suffix is another, or the file cannot be written.
        """
        from lightning_fax._render import comparison as render

        writers = {
            ".html": lambda: render.html(self),
            ".json": lambda: as_json(self.to_dict()),
            ".csv": lambda: render.csv(self),
        }
        save(path, writers)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, fit for JSON."""
        return self._state(Scores.to_dict)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Comparison":
        """Open what ``to_dict`` returned, in this release or an earlier one. It has no weights to ``apply``."""
        state = migrated("Comparison", stored)

        def opened(by_method: Mapping[str, Any]) -> dict[str, Scores]:
            return {name: Scores.from_dict(scores) for name, scores in by_method.items()}

        return cls(
            validation=opened(state["validation"]),
            test=opened(state["test"]),
            best=state["best"],
            tied=tuple(state["tied"]),
            intervals={name: tuple(ends) for name, ends in state["intervals"].items()},
            floors_met=dict(state["floors_met"]),
            seconds=dict(state["seconds"]),
            view=state["view"],
            views={view: opened(by_method) for view, by_method in state["views"].items()},
            notes=tuple(state["notes"]),
            offsets={name: tuple(values) for name, values in state["offsets"].items()},
            estimate=state["estimate"],
            verdicts=dict(state["verdicts"]),
            refer=state["refer"],
            details=ComparisonDetails(state["best"], dict(state["details"])),
        )

    def __getstate__(self) -> dict[str, Any]:
        return self._state(Scores.__getstate__)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(vars(self.from_dict(state)))

    def __repr__(self) -> str:
        from lightning_fax._render import comparison as render

        return render.text(self)

    def _repr_html_(self) -> str:
        from lightning_fax._render import comparison as render

        return render.notebook_html(self)

    def _state(self, store: Callable[[Scores], dict[str, Any]]) -> dict[str, Any]:
        """Return the stored form, in which ``store`` gives that of each ``Scores``."""

        def stored(by_method: Mapping[str, Scores]) -> dict[str, Any]:
            return {name: store(scores) for name, scores in by_method.items()}

        details = self.details
        state = {
            "best": self.best,
            "estimate": self.estimate,
            "tied": list(self.tied),
            "intervals": {name: list(ends) for name, ends in self.intervals.items()},
            "floors_met": dict(self.floors_met),
            "verdicts": dict(self.verdicts),
            "refer": self.refer,
            "seconds": dict(self.seconds),
            "notes": list(self.notes),
            "offsets": {name: list(values) for name, values in self.offsets.items()},
            "view": self.view,
            "validation": stored(self.validation),
            "test": stored(self.test),
            "views": {view: stored(by_method) for view, by_method in self.views.items()},
            "details": {name: details.figure(name) for name in (*details.figures, *_LATE_FIGURES)},
        }
        if self.validation[self.best].multilabel:
            state["requirements"] = self.requirements
        return stamped(state)

    def _method(self, method: str | None) -> str:
        if method is None:
            return self.best
        # A run of `compare_focus` may have any name, which `choice` would respell.
        return method if method in self.validation else choice("method", method, self.validation)
