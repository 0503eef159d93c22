"""The SelMix loop without its steps: from each round's statistics to the next distribution and the best round."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_fax import sampling as rules
from lightning_fax._core.checks import UsageError, count, fraction, number
from lightning_fax._core.tables import plain
from lightning_fax._reports import Report, Scores, score
from lightning_fax._scoring.counts import Counts
from lightning_fax._scoring.head import by_class_weights
from lightning_fax._selmix.pairs import PairPlan
from lightning_fax.functional import gain_matrix
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import TOLERANCE
from lightning_fax.objectives._constrained import as_objective

_NAMED = 8


@dataclass(frozen=True)
class Settings:
    objective: Objective
    sampling: Callable[..., Any]
    beta_min: float
    smoothing: float
    pseudo_label_every: int

    @classmethod
    def checked(cls, objective: Any, sampling: Any, beta_min: float, smoothing: float, every: int) -> "Settings":
        if sampling is not None and (isinstance(sampling, type) or not callable(sampling)):
            raise UsageError(f"`sampling` must be a function or an instance, such as `Softmax()`, but is {sampling!r}.")
        return cls(
            as_objective(objective),
            sampling or rules.ScaledSoftmax(),
            fraction("beta_min", beta_min),
            number("smoothing", smoothing, 0),
            count("pseudo_label_every", every),
        )


class Rounds:
    """All that carries over from one round to the next, apart from the weights."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._objective = settings, settings.objective
        self.report: Report | None = None
        self.confusion: Tensor | None = None
        self.gain: Tensor | None = None
        self.distribution: Tensor | None = None
        self.pseudo_labels: Tensor | None = None

    @property
    def finished(self) -> int:
        """The number of rounds measured, round 0 included."""
        return 0 if self.report is None else len(self.report.values)

    @property
    def best_is_latest(self) -> bool:
        return self.report is not None and self.report.best_round == self.finished - 1

    @property
    def needs_pseudo_labels(self) -> bool:
        return self.pseudo_labels is None or (self.finished - 1) % self.settings.pseudo_label_every == 0

    def bind(self, train_counts: Tensor, class_names: tuple[str, ...] | None) -> None:
        """Tell the objective about the data, and refuse to go on with another objective than a stored run's."""
        self._objective = self.settings.objective.bind(train_counts.tolist(), class_names)
        for stored in (self.report.start, self.report.best) if self.report else ():
            now = score(self._objective, stored.confusion)
            if not all(math.isclose(getattr(now, n), getattr(stored, n), abs_tol=1e-7) for n in ("value", "violation")):
                raise UsageError(
                    f"The checkpoint was fine-tuned for another objective ({stored.objective}), so its rounds do not "
                    "compare with this run's. Resume with the same objective, or start afresh with `init_from=`."
                )

    def update(self, counts: Counts, weight: Tensor, bias: Tensor | None, train_counts: Tensor) -> Scores:
        """Take in a round that was measured with the head ``weight`` and ``bias``."""
        settings, confusion = self.settings, counts.confusion
        scores = score(self._objective, confusion)
        self.confusion, self.gain = confusion, None  # frees two K by K tables before more are computed
        self.gain = gain_matrix(
            self._objective,
            confusion,
            counts.prototypes.to(torch.promote_types(weight.dtype, torch.float32)),
            *by_class_weights(weight, bias),
            beta=(1 + settings.beta_min) / 2,
            smoothing=settings.smoothing,
        )
        trained = train_counts > 0
        usable = trained & (scores.support > 0)
        fresh = pair_distribution(settings.sampling, self.gain, usable if usable.any() else trained)
        if self.distribution is not None:
            fresh.lerp_(self.distribution, getattr(settings.sampling, "averaging", rules._AVERAGING))
        self.distribution, self.report = fresh, _extended(self.report, scores)
        return scores

    def plan(self, seed: int) -> PairPlan:
        assert self.distribution is not None, "round 0 comes first"
        return PairPlan.of(self.distribution, self.pseudo_labels, seed)

    def state_dict(self) -> dict[str, Any]:
        tensors = {name: getattr(self, name) for name in ("confusion", "gain", "distribution", "pseudo_labels")}
        return {"report": self.report and self.report._stored(), **tensors}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.report = Report.from_dict(state["report"])
        for name in ("confusion", "gain", "distribution", "pseudo_labels"):
            setattr(self, name, None if state[name] is None else state[name].cpu())


def pair_distribution(rule: Callable[..., Any], gain: Tensor, usable: Tensor) -> Tensor:
    """Return the rule's distribution over the pairs of ``usable`` classes. The rule sees a gain of 0 for the rest."""
    masked = ~(usable[:, None] & usable)
    weights = torch.as_tensor(rule(gain.masked_fill(masked, 0)), dtype=torch.float64)
    if weights.shape != gain.shape or not weights.min() >= 0 or weights.max() == math.inf:
        raise UsageError(f"`sampling` must return {len(gain)} by {len(gain)} finite weights, none of them negative.")
    weights = weights.masked_fill(masked, 0)
    if not weights.any():
        weights = (~masked).double()
    return weights.div_(weights.sum())


def rank_score(value: float, violation: float) -> float:
    """Return one number that rises as rounds get better: above -1 where the constraints hold, below it elsewhere."""
    if violation:
        return -1 - violation
    return value if value >= 0 else value / (1 - value)


def absent_classes(scores: Scores, train_counts: Tensor) -> list[str]:
    """Return a warning for each split that lacks classes."""
    splits = {"training": train_counts, "validation": scores.support}
    missing = {split: (counts == 0).nonzero()[:, 0].tolist() for split, counts in splits.items()}
    return [
        f"The {split} data has no sample of {len(classes)} of the head's {len(train_counts)} classes "
        f"({_some([scores._name(k) for k in classes])}). SelMix draws no pairs with them, so their recall may fall. "
        "Check the data, `head` and `limit_val_batches`."
        for split, classes in missing.items()
        if classes
    ]


def closing_warnings(report: Report) -> list[str]:
    messages = [report.best._thin_support()]
    if report.best.violation:
        broken = [f"{c.name} is {c.value:.4f}, under {c.floor:.4f}" for c in report.best.constraints if not c.met]
        messages.append(
            f"No round met the constraints; the closest is round {report.best_round}. Still broken: "
            f"{_some(broken) or f'a violation of {report.best.violation:.4g}'}. Lower the floors, or train for longer."
        )
    return [message for message in messages if message]


def _extended(report: Report | None, scores: Scores) -> Report:
    if report is None:
        return Report(scores, scores, 0, (scores.value,), (scores.violation,))
    closer = report.best.violation - scores.violation
    if closer > TOLERANCE or (closer > -TOLERANCE and scores.value > report.best.value):
        report = dataclasses.replace(report, best=scores, best_round=len(report.values))
    return dataclasses.replace(
        report, values=(*report.values, scores.value), violations=(*report.violations, scores.violation)
    )


def _some(texts: list[str]) -> str:
    more = f"; and {len(texts) - _NAMED} more" if len(texts) > _NAMED else ""
    return "; ".join(plain(text, 100) for text in texts[:_NAMED]) + more
