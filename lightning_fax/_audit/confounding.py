"""How well a part alone predicts the label. Where it does, the data is confounded, whatever the model relies on."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.inputs import Candidate
from lightning_fax._audit.reading import AuditData
from lightning_fax._data.reservoir import Sample

_FEWEST_IN_CLASS = 10
_ENOUGH_IN_CLASS = 50
# The AUC's interval must lie above this. Among many classes, one often has a look of its own.
_HIGH_AUC = 0.8
_HIGH_AUC_AMONG_MANY = 0.9


class Prediction(NamedTuple):
    """The AUC of the class that a part tells best from the others, and that class if the AUC is high."""

    auc: float | None = None
    label: int | None = None


class PoolLabels:
    """The labels of the pool's rows, to be predicted by a linear fit to a few numbers about each part.

    Attributes:
        is_validation: A mask of the validation rows.
        classes: Each row's class, or None where a sample has several labels.
    """

    def __init__(self, data: AuditData, pool: Sample) -> None:
        splits = [split.outputs for split in data.pooled_splits]
        labels = torch.cat([split.targets.labels.cpu() for split in splits])[pool.places]
        self.is_validation = pool.strata % 2 == 1
        self.classes = data.classes.task.choose(one_class=labels, tags=None)
        self._members = data.classes.members(labels)[: data.classes.task.num_classes].T
        self._folds = torch.cat([split.targets.folds() for split in splits])[pool.places]
        # The pool is even over the predicted classes. Unweighted, it would have too few of the
        # rows of a rare class that the model misses, and those tend to lack the part.
        self._weights = data.pool_weights(pool)
        # Validation rows are not augmented, so they are used alone where they suffice.
        sizes = self._members[self.is_validation].sum(0)
        suffices = bool(sizes[self._members.any(0)].ge(_ENOUGH_IN_CLASS).all())
        self._among = self.is_validation if suffices else torch.ones_like(self.is_validation)

    def predicted_by(self, parts: Sequence[Candidate], batches: Iterable[Any]) -> list[Prediction]:
        """Return how well each part predicts the label, given batches of all the pool's rows in their order."""
        summaries: list[list[Tensor]] = [[] for _ in parts]
        for batch in batches if any(part.summary for part in parts) else ():
            for part, collected in zip(parts, summaries, strict=True):
                if part.summary:
                    collected.append(part.summary(batch).cpu())
        return [
            self._cross_fitted(torch.cat(collected), part.among) if collected else Prediction()
            for part, collected in zip(parts, summaries, strict=True)
        ]

    def _cross_fitted(self, summary: Tensor, among: Tensor | None) -> Prediction:
        """Cross-fit a ridge classifier to a few numbers for each row of the pool, using only the rows ``among``."""
        from sklearn.linear_model import Ridge
        from sklearn.model_selection import PredefinedSplit, cross_val_predict

        rows = self._among if among is None else among
        members = self._members[rows]
        folds = self._folds[rows]
        fewer = torch.minimum(members.sum(0), (~members).sum(0))
        is_scored = fewer >= _FEWEST_IN_CLASS
        if not is_scored.any() or len(folds.unique()) < 2:
            return Prediction()

        values = summary[rows].flatten(1).double().nan_to_num(0, 0, 0)
        spread, mean = torch.std_mean(values, 0)
        standardised = ((values - mean) / (spread + 1e-9)).numpy()
        scores = cross_val_predict(
            Ridge(alpha=10), standardised, members.double().numpy(), cv=PredefinedSplit(folds)
        )
        aucs = _aucs(torch.as_tensor(scores).view(members.shape), members, self._weights[rows])

        # This variance is the most that an AUC can have.
        lows = aucs - 1.96 * (aucs * (1 - aucs) / fewer).sqrt()
        best = int(lows.where(is_scored, -1).argmax())
        level = _HIGH_AUC if members.shape[1] <= 2 else _HIGH_AUC_AMONG_MANY
        return Prediction(float(aucs[best]), best if lows[best] > level else None)


def _aucs(scores: Tensor, members: Tensor, weights: Tensor) -> Tensor:
    """Return each column's weighted ROC AUC. scikit-learn takes a call for each, which is slow with many classes."""
    ordered, order = scores.T.contiguous().sort()
    inside = (members * weights[:, None]).T.gather(1, order).double()
    outside = (~members * weights[:, None]).T.gather(1, order).double()
    below = F.pad(outside.cumsum(1), (1, 0))
    # Ties count half.
    beaten = sum(
        below.gather(1, torch.searchsorted(ordered, ordered, right=right)) / 2
        for right in (False, True)
    )
    return ((inside * beaten).sum(1) / (inside.sum(1) * outside.sum(1))).clamp(0, 1)
