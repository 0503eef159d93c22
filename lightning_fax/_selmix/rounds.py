"""The SelMix loop without its steps: from each round's statistics to the next distribution and the best round."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_fax import sampling as rules
from lightning_fax._data.counts import Counts
from lightning_fax._model.head_layer import by_class_weights
from lightning_fax._scoring.ordering import rank_key
from lightning_fax._scoring.scores import Report, Scores, score
from lightning_fax._selmix.pairs import PairPlan
from lightning_fax._util import limits
from lightning_fax._util.checks import UsageError, count, fraction, number
from lightning_fax._util.text import join_truncated
from lightning_fax.functional import gain_matrix
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import check_groups, with_group_names
from lightning_fax.objectives._constrained import as_objective

_MOST_IN_DOUBLE = 500  # classes or cells; with more, the gain's products dominate a round, and float32 halves them


@dataclass(frozen=True)
class Settings:
    objective: Objective
    sampling: Callable[..., Any]
    beta_min: float
    smoothing: float
    pseudo_label_every: int

    @classmethod
    def checked(
        cls, objective: Any, sampling: Any, beta_min: float, smoothing: float, every: int
    ) -> "Settings":
        if sampling is not None and (isinstance(sampling, type) or not callable(sampling)):
            raise UsageError(
                f"`sampling` must be a function or an instance, such as `Softmax()`, but is {sampling!r}."
            )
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
        self.settings, self.objective = settings, settings.objective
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
        return (
            self.pseudo_labels is None
            or (self.finished - 1) % self.settings.pseudo_label_every == 0
        )

    def bind(self, train_counts: Tensor, class_names: tuple[str, ...] | None) -> None:
        """Tell the objective about the data, and refuse to go on with another objective than a stored run's."""
        self.objective = self.settings.objective.bind(train_counts.tolist(), class_names)
        for stored in (self.report.start, self.report.best) if self.report else ():
            now = score(
                with_group_names(self.objective, stored._disjoint_names), stored._disjoint_counts
            )
            if not all(
                math.isclose(getattr(now, n), getattr(stored, n), abs_tol=1e-7)
                for n in ("value", "violation")
            ):
                raise UsageError(
                    f"The checkpoint was fine-tuned for another objective ({stored.objective}), so its rounds do not "
                    "compare with this run's. Resume with the same objective, or start afresh with `init_from=`."
                )

    def update(
        self, counts: Counts, weight: Tensor, bias: Tensor | None, train_counts: Tensor
    ) -> Scores:
        """Take in a round that was measured with the head ``weight`` and ``bias``.

        Pairs are of cells where the objective reads groups and ``train_counts`` has an entry for each cell.
        """
        settings, names, grouped = (
            self.settings,
            counts.group_names or None,
            self.objective.needs_groups,
        )
        check_groups(self.objective, names is not None)
        if (
            self.report
            and len(train_counts) > counts.confusion.shape[-1]
            and names != self.report.start._disjoint_names
        ):
            raise UsageError(
                "The validation data's groups have changed during the run. Validate on all of it."
            )
        self.objective = with_group_names(self.objective, names)
        scores = score(self.objective, counts.confusion)
        self.confusion, self.gain = (
            scores.confusion,
            None,
        )  # frees two K by K tables before more are computed
        if grouped:
            _check_cells(counts.confusion)
        confusion, prototypes = (
            (counts.confusion, counts.prototypes) if grouped else _pooled(counts)
        )
        dtype = torch.float64 if len(prototypes) <= _MOST_IN_DOUBLE else torch.float32
        z, w, b = (part.to(dtype) for part in (prototypes, *by_class_weights(weight, bias)))
        support, beta = confusion.sum(-1), (1 + settings.beta_min) / 2
        options: dict[str, Any] = {
            "beta": beta,
            "smoothing": settings.smoothing,
            "center": grouped and len(support) > 1,
        }
        self.gain = gain_matrix(self.objective, confusion, z, w, b, **options).double()
        if len(self.gain) > len(train_counts):
            self.gain, support = _by_class(self.gain, support), scores.support
        trained = train_counts > 0
        usable = trained & (support.flatten() > 0)
        fresh = pair_distribution(
            settings.sampling, self.gain, usable if usable.any() else trained
        )
        if self.distribution is not None:
            fresh.lerp_(
                self.distribution, getattr(settings.sampling, "averaging", rules._AVERAGING)
            )
        self.distribution, self.report = fresh, _extended(self.report, scores)
        return scores

    def opening_warnings(self, scores: Scores, train_counts: Tensor) -> list[str]:
        """Return a warning for each split that lacks classes, and for validation cells that cannot be drawn."""
        by_cell = train_counts.view(-1, len(scores.support))
        splits = {"training": by_cell.sum(0), "validation": scores.support}
        missing = {
            split: (counts == 0).nonzero()[:, 0].tolist() for split, counts in splits.items()
        }
        messages = [
            f"The {split} data has no sample of {len(classes)} of the head's {len(scores.support)} classes "
            f"({join_truncated([scores._name(k) for k in classes])}). SelMix draws no pairs with them, so their "
            "recall may fall. Check the data, `head` and `limit_val_batches`."
            for split, classes in missing.items()
            if classes
        ]
        if len(by_cell) > 1 and (names := scores._disjoint_names):
            untrained = ((by_cell == 0) & (scores._disjoint_counts.sum(-1) > 0)).nonzero().tolist()
            if cells := [f"{scores._name(k)} in {names[g]}" for g, k in untrained]:
                messages.append(
                    f"Only the validation data has samples of {join_truncated(cells)}. They count towards the "
                    "objective, but SelMix cannot train on them."
                )
        return messages

    def plan(self, seed: int) -> PairPlan:
        assert self.distribution is not None and self.confusion is not None, "round 0 comes first"
        return PairPlan.of(self.distribution, self.pseudo_labels, seed, len(self.confusion))

    def state_dict(self) -> dict[str, Any]:
        tensors = {
            name: getattr(self, name)
            for name in ("confusion", "gain", "distribution", "pseudo_labels")
        }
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
        raise UsageError(
            f"`sampling` must return {len(gain)} by {len(gain)} finite weights, none of them negative."
        )
    weights = weights.masked_fill(masked, 0)
    if not weights.any():
        weights = (~masked).double()
    return weights.div_(weights.sum())


def rank_score(value: float, violation: float) -> float:
    """Return one number that rises as rounds get better: above -1 where the constraints hold, below it elsewhere."""
    if violation:
        return -1 - violation
    return value if value >= 0 else value / (1 - value)


def _extended(report: Report | None, scores: Scores) -> Report:
    if report is None:
        return Report(scores, scores, 0, (scores.value,), (scores.violation,))
    if rank_key(scores) > rank_key(report.best):
        report = dataclasses.replace(report, best=scores, best_round=len(report.values))
    return dataclasses.replace(
        report,
        values=(*report.values, scores.value),
        violations=(*report.violations, scores.violation),
    )


def _pooled(counts: Counts) -> tuple[Tensor, Tensor]:
    """Return the confusion matrix and the prototypes of the classes, whatever their groups."""
    if counts.confusion.ndim == 2:
        return counts.confusion, counts.prototypes
    confusion = counts.confusion.sum(0)
    sums = counts.feature_sums.unflatten(0, counts.confusion.shape[:2]).sum(0)
    return confusion, sums / confusion.sum(1, keepdim=True).clamp_min(1)


def _by_class(gain: Tensor, support: Tensor) -> Tensor:
    """Average the gains of cells over each class's groups, for training data that has none."""
    shares = (support / support.sum(0).clamp_min(1)).to(gain)
    return torch.einsum(
        "gk,gkhl,hl->kl", shares, gain.view(*support.shape, *support.shape), shares
    )


def _check_cells(confusion: Tensor) -> None:
    cells, samples = confusion.shape[:2].numel(), int(confusion.sum())
    if cells > samples:
        raise UsageError(
            f"{len(confusion)} groups and {confusion.shape[1]} classes make {cells:,} cells, more than the "
            f"{samples:,} validation samples, so their recalls cannot be measured. Merge groups, or cross fewer "
            "fields."
        )
    limits.check_classes(cells, "cells (classes times groups)")
