"""What a fine-tuning run changed."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from lightning_fax import _stored
from lightning_fax._scoring.cautions import given_up, thin_support, unmet
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.files import AnyPath

OPTIMISTIC = (
    "The result was chosen on this validation data, so its scores are optimistic. Score it on "
    "test data."
)


@dataclass(frozen=True)
class Report:
    """A fine-tuning run, on its validation data. It prints as a before-and-after table.

    Attributes:
        start: The scores of round 0, before any step.
        best: The scores of the result, with its offsets. It has the least violation, and then the highest value.
        best_round: The round that it comes from.
        values: Every round's value, without offsets.
        violations: Every round's violation, without offsets.
        offsets: What was added to the head's bias after that round, one number a class, or None.
        notes: What else a reader must know about the result.
        view: The view of the inputs that was scored, such as "swapped", or None for the data as it is.

    Examples:
        >>> from lightning_fax import evaluate_logits
        >>> start, best = (evaluate_logits(logits, [0, 1]) for logits in ([-2.0, -1.0], [-1.0, 2.0]))
        >>> report = Report(start, best, best_round=1, values=(0.5, 1.0), violations=(0.0, 0.0))
        >>> Report.from_dict(report.to_dict()).best.value
        1.0
    """

    start: Scores
    best: Scores
    best_round: int
    values: tuple[float, ...]
    violations: tuple[float, ...]
    _: KW_ONLY
    offsets: tuple[float, ...] | None = None
    notes: tuple[str, ...] = ()
    view: str | None = None

    def save(self, path: AnyPath) -> None:
        """Write a self-contained page to an ``.html`` file, or ``to_dict()`` to a ``.json`` file.

        Raises:
            ValueError: If the path has another suffix.
        """
        from lightning_fax._render import report

        writers = {
            ".html": lambda: report.html(self),
            ".json": lambda: _stored.as_json(self.to_dict()),
        }
        _stored.save(path, writers)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, fit for JSON."""
        return self.__getstate__() | {
            "start": self.start.to_dict(),
            "best": self.best.to_dict(),
            "warnings": run_warnings(self),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Report":
        """Open what ``to_dict`` returned, in this release or an earlier one."""
        state = _stored.migrated("Report", stored)
        return cls(
            Scores.from_dict(state["start"]),
            Scores.from_dict(state["best"]),
            state["best_round"],
            tuple(state["values"]),
            tuple(state["violations"]),
            offsets=None if state["offsets"] is None else tuple(state["offsets"]),
            notes=tuple(state["notes"]),
            view=state["view"],
        )

    def __getstate__(self) -> dict[str, Any]:
        state = {
            "start": self.start.__getstate__(),
            "best": self.best.__getstate__(),
            "best_round": self.best_round,
            "values": list(self.values),
            "violations": list(self.violations),
            "offsets": None if self.offsets is None else list(self.offsets),
            "notes": list(self.notes),
            "view": self.view,
            "chosen_on_this_data": True,
        }
        return _stored.stamped(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self.from_dict(state)))

    def __str__(self) -> str:
        from lightning_fax._render import report

        return report.text(self)


def setbacks(report: Report) -> list[str]:
    """Return a warning if the constraints are not met, and one if a class was given up."""
    messages = []
    shortfall = unmet(report.best)
    if shortfall:
        with_offsets = " with offsets" if report.offsets else ""
        checks = report.best.constraints
        verdicts = {check.verdict for check in checks if not check.met}
        outcome = "confirmed" if verdicts == {"not confirmed"} else "met"
        messages.append(
            f"No round {outcome} the constraints; the closest is round {report.best_round}"
            f"{with_offsets}. On validation data, {shortfall}. Relax the constraints, or improve "
            "the model."
        )
    fall = given_up(report.start, report.best, "validation")
    return [*messages, fall] if fall else messages


def run_warnings(report: Report) -> list[str]:
    """Return all that the user should be warned of at the end of a run."""
    thin = thin_support(report.best, "validation")
    return [thin, *setbacks(report)] if thin else setbacks(report)
