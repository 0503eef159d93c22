"""The objectives that have no constraint. Those on recall leave out classes that have no samples."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_fax._core import rates
from lightning_fax._core.checks import UsageError, positive
from lightning_fax.objectives._base import Objective
from lightning_fax.objectives._classes import as_selection

_LIFT = 0.01  # added to each recall in a surrogate whose gradient would vanish or explode at zero


class MeanRecall(Objective):
    """The mean of the classes' recalls, or balanced accuracy."""

    def __call__(self, confusion: Tensor) -> Tensor:
        return _recalls(confusion).mean()


class _Lowest(Objective):
    def __init__(self, *, sharpness: float = 50.0) -> None:
        self.sharpness = positive("sharpness", sharpness)

    def __call__(self, confusion: Tensor) -> Tensor:
        return self._candidates(confusion).min()

    def surrogate(self, confusion: Tensor) -> Tensor:
        return _soft_min(self._candidates(confusion), self.sharpness)

    def _candidates(self, confusion: Tensor) -> Tensor:
        return _recalls(confusion)


class MinRecall(_Lowest):
    """The worst class's recall.

    Args:
        sharpness: s in the surrogate -logsumexp(-s * recall) / s. A lower one spreads the effort over more classes.
    """


class MinHeadTailRecall(_Lowest):
    """The lower of the head classes' and the tail classes' mean recall.

    Args:
        tail: The tail classes, by index or name. By default, the rarest tenth by training count.
        sharpness: As in :class:`MinRecall`.
    """

    def __init__(self, *, tail: int | str | Sequence[int | str] | None = None, sharpness: float = 50.0) -> None:
        super().__init__(sharpness=sharpness)
        self.tail = as_selection("tail", tail)

    def _candidates(self, confusion: Tensor) -> Tensor:
        groups = self._classes.head_and_tail(self.tail, confusion) & rates.present(confusion)
        recall = rates.recall(confusion)
        return torch.stack([recall[group].mean() for group in groups if group.any()])


class MinCoverage(_Lowest):
    """The smallest share of the predictions that any class gets. It is at most 1 / K.

    Args:
        sharpness: As in :class:`MinRecall`, for coverage in units of 1 / K.
    """

    def surrogate(self, confusion: Tensor) -> Tensor:
        return _soft_min(self._candidates(confusion), self.sharpness * len(confusion))

    def _candidates(self, confusion: Tensor) -> Tensor:
        return confusion.sum(0)[rates.present(confusion)]


class HMeanRecall(Objective):
    """The harmonic mean of the classes' recalls."""

    def __call__(self, confusion: Tensor) -> Tensor:
        return 1 / (1 / _recalls(confusion)).mean()

    def surrogate(self, confusion: Tensor) -> Tensor:
        return 1 / (1 / (_recalls(confusion) + _LIFT)).mean()


class GMeanRecall(Objective):
    """The geometric mean of the classes' recalls."""

    def __call__(self, confusion: Tensor) -> Tensor:
        return _recalls(confusion).log().mean().exp()

    def surrogate(self, confusion: Tensor) -> Tensor:
        return (_recalls(confusion) + _LIFT).log().mean().exp()


class Accuracy(Objective):
    """The share of correct predictions, at the validation set's class frequencies."""

    def __call__(self, confusion: Tensor) -> Tensor:
        return confusion.trace()


class MacroFBeta(Objective):
    """The mean F-beta score of the classes that occur or are predicted.

    Args:
        beta: How many times as much recall counts as precision.
    """

    def __init__(self, beta: float = 1.0) -> None:
        self.beta = positive("beta", beta)

    def __call__(self, confusion: Tensor) -> Tensor:
        whole = self.beta**2 * confusion.sum(1) + confusion.sum(0)
        return rates.ratio((1 + self.beta**2) * confusion.diagonal(), whole)[whole > 0].mean()

    @property
    def _title(self) -> str:
        return f"macro F{self.beta:g}"


class CostMatrix(Objective):
    """Minus the expected cost of a prediction.

    Args:
        costs: K by K. ``costs[i][j]`` is the cost of predicting class j for a sample of class i.
    """

    def __init__(self, costs: Sequence[Sequence[float]] | Tensor) -> None:
        try:
            on_host = costs.detach().cpu() if isinstance(costs, Tensor) else costs  # MPS has no float64
            self.costs = torch.as_tensor(on_host, dtype=torch.float64, device="cpu").clone()
        except (TypeError, ValueError) as error:
            raise UsageError(f"`costs` must be a square table of numbers: {error}") from error
        if self.costs.ndim != 2 or len(self.costs) != self.costs.shape[1] or not self.costs.isfinite().all():
            raise UsageError(f"`costs` must be a square table of finite numbers, but has shape {(*self.costs.shape,)}.")

    def __call__(self, confusion: Tensor) -> Tensor:
        if self.costs.shape != confusion.shape:
            raise UsageError(
                f"The cost matrix is {len(self.costs)} by {len(self.costs)}, but the model has {len(confusion)} "
                "classes. Give a row for each true class and a column for each predicted one."
            )
        return -(self.costs.to(confusion) * confusion).sum()

    @property
    def _title(self) -> str:
        return "minus expected cost"


def _recalls(confusion: Tensor) -> Tensor:
    return rates.recall(confusion)[rates.present(confusion)]


def _soft_min(values: Tensor, sharpness: float) -> Tensor:
    return -torch.logsumexp(-sharpness * values, 0) / sharpness
