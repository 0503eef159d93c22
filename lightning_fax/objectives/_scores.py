"""The objectives that have no constraint. Those on recall leave out classes that have no samples."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util import rates
from lightning_fax._util.checks import UsageError, positive
from lightning_fax.objectives._base import VectorizedObjective
from lightning_fax.objectives._classes import as_selection

_LIFT = 0.01  # added to each recall in a surrogate whose gradient would vanish or explode at zero
# Among many classes, a sharp minimum spends each round on the few that chance put last. See benchmarks/sharpness.py.
_FEW, _SHARP, _SOFT = 25, 20.0, 10.0


class MeanRecall(VectorizedObjective):
    """The mean of the classes' recalls, also called balanced accuracy.

    Examples:
        >>> MeanRecall()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.6250)
    """

    def _vectorized_value(self, tally: Tally) -> Tensor:
        return _recalls(tally).mean(-1)


class _Lowest(VectorizedObjective):
    def __init__(self, *, sharpness: float | None = None) -> None:
        self.sharpness = None if sharpness is None else positive("sharpness", sharpness)

    def _vectorized_value(self, tally: Tally) -> Tensor:
        return self._candidates(tally).amin(-1)

    def _vectorized_surrogate(self, tally: Tally) -> Tensor:
        return self._soft_min(self._candidates(tally))

    def _soft_min(self, values: Tensor) -> Tensor:
        sharpness = self.sharpness or (_SHARP if values.shape[-1] <= _FEW else _SOFT)
        return -torch.logsumexp(-sharpness * values, -1) / sharpness

    def _candidates(self, tally: Tally) -> Tensor:
        return _recalls(tally.by_group(self._classes.overlap) if self.needs_groups else tally)

    def _trials(self, tally: Tally) -> Tensor:
        """Return how many independent samples each candidate counts as."""
        return _among(self._classes.trials(tally), tally.present)

    def _minimum_over(self, tally: Tally) -> tuple[Tensor, Tensor] | None:
        tally = tally.by_group(self._classes.overlap) if self.needs_groups else tally.pooled()
        return (
            None if self._overrides("__call__") else (self._candidates(tally), self._trials(tally))
        )


class MinRecall(_Lowest):
    """The recall of the worst class.

    Args:
        sharpness: s in the smooth stand-in -logsumexp(-s * recall) / s, whose gradient steers the tuning. A lower one
            spreads the effort over more classes. By default it is 20 for up to 25 classes, and 10 for more.

    Examples:
        >>> MinRecall()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.5000)

    Raises:
        ValueError: If `sharpness` is not above 0.
    """


class WorstGroup(_Lowest):
    """The lowest recall of any class within any group. A class that a group lacks is left out.

    Args:
        sharpness: As in ``MinRecall``, over all classes within all groups.

    Examples:
        >>> WorstGroup()(torch.tensor([[[9, 1], [2, 8]], [[10, 0], [6, 4]]]) / 40)
        tensor(0.4000)

    Raises:
        ValueError: When it is scored, if the data has no groups.
    """

    @property
    def needs_groups(self) -> bool:
        return True

    def _scores_group(self, group: Tally) -> bool:
        return True


class MinHeadTailRecall(_Lowest):
    """The lower of two means: the recall of the common (head) classes, and that of the rare (tail) classes.

    Args:
        tail: The tail classes, by index or name. By default, the rarest tenth by training count.
        sharpness: As in ``MinRecall``.

    Examples:
        >>> MinHeadTailRecall(tail=[1])(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.5000)

    Raises:
        ValueError: When it is scored, if a chosen class is unknown.
    """

    def __init__(
        self,
        *,
        tail: int | str | Sequence[int | str] | None = None,
        sharpness: float | None = None,
    ) -> None:
        super().__init__(sharpness=sharpness)
        self.tail = as_selection("tail", tail)

    def _candidates(self, tally: Tally) -> Tensor:
        return torch.stack(
            [_among(tally.recall, part).mean(-1) for part in self._parts(tally)], -1
        )

    def _trials(self, tally: Tally) -> Tensor:
        trials = self._classes.trials(tally) / self._classes.across_classes
        return torch.stack(
            [part.sum() ** 2 / (1 / _among(trials, part)).sum(-1) for part in self._parts(tally)],
            -1,
        )

    def _parts(self, tally: Tally) -> list[Tensor]:
        return [
            part[None]
            for part in self._classes.head_and_tail(self.tail, tally.support) & tally.present
            if part.any()
        ]


class MinCoverage(_Lowest):
    """The smallest share of the predictions that any class gets. With K classes, it is at most 1 / K.

    Args:
        sharpness: As in ``MinRecall``, for coverage in units of 1 / K.

    Examples:
        >>> MinCoverage()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.3000)

    Raises:
        ValueError: If `sharpness` is not above 0.
    """

    def _vectorized_surrogate(self, tally: Tally) -> Tensor:
        return self._soft_min(self._candidates(tally) * tally.size) / tally.size

    def _candidates(self, tally: Tally) -> Tensor:
        return _among(tally.predicted, tally.present)

    def _trials(self, tally: Tally) -> Tensor:
        return self._classes.group_trials(tally)[..., 0]


class HMeanRecall(VectorizedObjective):
    """The harmonic mean of the classes' recalls, which weighs the weak classes most.

    Examples:
        >>> HMeanRecall()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.6000)
    """

    def _vectorized_value(self, tally: Tally) -> Tensor:
        return 1 / (1 / _recalls(tally)).mean(-1)

    def _vectorized_surrogate(self, tally: Tally) -> Tensor:
        return 1 / (1 / (_recalls(tally) + _LIFT)).mean(-1)


class GMeanRecall(VectorizedObjective):
    """The geometric mean of the classes' recalls, which lies between their harmonic and their plain mean.

    Examples:
        >>> GMeanRecall()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.6124)
    """

    def _vectorized_value(self, tally: Tally) -> Tensor:
        return _recalls(tally).log().mean(-1).exp()

    def _vectorized_surrogate(self, tally: Tally) -> Tensor:
        return (_recalls(tally) + _LIFT).log().mean(-1).exp()


class Accuracy(VectorizedObjective):
    """The share of correct predictions, at the class frequencies of the data that is scored.

    With several labels a sample, each label of a sample is one prediction, so this is 1 less the Hamming loss.

    Examples:
        >>> Accuracy()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.7000)
    """

    def _vectorized_value(self, tally: Tally) -> Tensor:
        return tally.hits.sum((-2, -1)) if tally.known is None else tally.accuracy[..., 0]


class MicroF1(VectorizedObjective):
    """The F1 score of all labels' decisions together, so that common labels count most. Its name is "micro_f1".

    With one class a sample, it equals the accuracy.
    """

    def _vectorized_value(self, tally: Tally) -> Tensor:
        return rates.ratio(
            2 * tally.hits.sum((-2, -1)), (tally.support + tally.predicted).sum((-2, -1))
        )

    @property
    def _title(self) -> str:
        return "micro F1"


class _ClassMean(VectorizedObjective):
    """The mean of one rate over the chosen classes. It leaves out those for which the rate has no meaning."""

    classes: tuple[int | str, ...] | None = None

    def __init__(self, classes: int | str | Sequence[int | str] | None = None) -> None:
        self.classes = as_selection("classes", classes)

    @abstractmethod
    def _rate(self, tally: Tally) -> tuple[Tensor, Tensor]:
        """Return each class's rate, and whether it counts."""

    def _vectorized_value(self, tally: Tally) -> Tensor:
        rate, counted = (part[..., 0, self._chosen(tally)] for part in self._rate(tally))
        return rates.ratio((rate * counted).sum(-1), counted.sum(-1))

    def _chosen(self, tally: Tally) -> list[int] | slice:
        return (
            slice(None)
            if self.classes is None
            else self._classes.indices(self.classes, tally.size)
        )

    def _scores_group(self, group: Tally) -> bool:
        return bool(group.support[0, self._chosen(group)].any())

    @property
    def _rate_name(self) -> str:
        return super()._title

    @property
    def _title(self) -> str:
        if self.classes is None:
            return f"macro {self._rate_name}"
        names = self._classes.names or ()
        shown = [
            k if isinstance(k, str) else names[k] if 0 <= k < len(names) else f"class {k}"
            for k in self.classes
        ]
        return f"{self._rate_name} of {', '.join(shown)}"


class Recall(_ClassMean):
    """The mean recall, or sensitivity, of the chosen classes. Those that have no samples are left out.

    Args:
        classes: The classes, by index or name. By default, all.

    Examples:
        >>> Recall(0)(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.7500)

    Raises:
        ValueError: When it is scored, if a chosen class is unknown.
    """

    def _rate(self, tally: Tally) -> tuple[Tensor, Tensor]:
        return tally.recall, tally.support > 0


class Precision(_ClassMean):
    """The mean precision of the chosen classes. A class that occurs but is never predicted has 0.

    Args:
        classes: The classes, by index or name. By default, all that occur or are predicted.

    Examples:
        >>> Precision(1)(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.3333)

    Raises:
        ValueError: When it is scored, if a chosen class is unknown.
    """

    def _rate(self, tally: Tally) -> tuple[Tensor, Tensor]:
        return rates.ratio(tally.hits, tally.predicted), tally.support + tally.predicted > 0


class Specificity(_ClassMean):
    """The mean specificity of the chosen classes: the share of the other samples that are not taken for the class.

    Args:
        classes: The classes, by index or name. By default, all that occur or are predicted. With two classes, name the
            positive one.

    Examples:
        >>> Specificity(1)(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.7500)

    Raises:
        ValueError: When it is scored, if a chosen class is unknown.
    """

    def _rate(self, tally: Tally) -> tuple[Tensor, Tensor]:
        others = tally.totals - tally.support
        counted = (others > 0) & (
            (tally.support + tally.predicted > 0) | (self.classes is not None)
        )
        return 1 - rates.ratio(tally.predicted - tally.hits, others), counted

    def _scores_group(self, group: Tally) -> bool:
        return bool((group.totals > group.support)[0, self._chosen(group)].any())


class FBeta(_ClassMean):
    """The mean F-beta score of the chosen classes.

    Args:
        beta: How many times as much recall counts as precision.
        classes: The classes, by index or name. By default, all that occur or are predicted.

    Examples:
        >>> FBeta(classes=1)(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.4000)

    Raises:
        ValueError: When it is scored, if a chosen class is unknown.
    """

    def __init__(
        self, beta: float = 1.0, classes: int | str | Sequence[int | str] | None = None
    ) -> None:
        super().__init__(classes)
        self.beta = positive("beta", beta)

    def _rate(self, tally: Tally) -> tuple[Tensor, Tensor]:
        whole = self.beta**2 * tally.support + tally.predicted
        return rates.ratio((1 + self.beta**2) * tally.hits, whole), whole > 0

    @property
    def _rate_name(self) -> str:
        return f"F{self.beta:g}"


class MacroFBeta(FBeta):
    """The mean F-beta score of all classes that occur or are predicted.

    Args:
        beta: How many times as much recall counts as precision.

    Examples:
        >>> MacroFBeta()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.6000)

    Raises:
        ValueError: If `beta` is not above 0.
    """

    def __init__(self, beta: float = 1.0) -> None:
        super().__init__(beta)


class CostMatrix(VectorizedObjective):
    """Minus the expected cost of a prediction, so that higher is better.

    Args:
        costs: K by K. ``costs[i][j]`` is the cost of predicting class j for a sample of class i.

    Raises:
        ValueError: If ``costs`` is not a square table of finite numbers.

    Examples:
        >>> CostMatrix([[0, 1], [5, 0]])(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(-0.7000)
    """

    def __init__(self, costs: Sequence[Sequence[float]] | Tensor) -> None:
        try:
            on_host = (
                costs.detach().cpu() if isinstance(costs, Tensor) else costs
            )  # MPS has no float64
            self.costs = torch.as_tensor(on_host, dtype=torch.float64, device="cpu").clone()
        except (TypeError, ValueError) as error:
            raise UsageError(f"`costs` must be a square table of numbers: {error}") from error
        if (
            self.costs.ndim != 2
            or len(self.costs) != self.costs.shape[1]
            or not self.costs.isfinite().all()
        ):
            raise UsageError(
                f"`costs` must be a square table of finite numbers, but has shape {(*self.costs.shape,)}."
            )

    def _vectorized_value(self, tally: Tally) -> Tensor:
        if len(self.costs) != tally.size:
            raise UsageError(
                f"The cost matrix is {len(self.costs)} by {len(self.costs)}, but the model has {tally.size} "
                "classes. Give a row for each true class and a column for each predicted one."
            )
        assert tally.matrices is not None
        return -(self.costs.to(tally.matrices) * tally.matrices).sum((-3, -2, -1))

    @property
    def _reads_matrices(self) -> bool:
        return True

    @property
    def _title(self) -> str:
        return "minus expected cost"


def _recalls(tally: Tally) -> Tensor:
    return _among(tally.recall, tally.present)


def _among(values: Tensor, cells: Tensor) -> Tensor:
    """Return the values of the flagged cells, in one dimension."""
    return values.flatten(-2) if cells.all() else values.flatten(-2)[..., cells.flatten()]
