"""The objectives that have no constraint. Those on recall leave out classes that have no samples."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import UsageError, positive
from lightning_fax._util.rates import ratio
from lightning_fax.objectives._base import TallyObjective
from lightning_fax.objectives._classes import Selection, as_selection
from lightning_fax.objectives._facts import Facts

_LIFT = 0.01  # added to each recall in a surrogate whose gradient would vanish or explode at zero

# Among many classes, a sharp minimum spends each round on the few that chance put last.
_FEW_CLASSES = 25
_SHARP = 20.0
_SOFT = 10.0


class MeanRecall(TallyObjective):
    """The mean of the classes' recalls, also called balanced accuracy.

    Examples:
        >>> MeanRecall()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.6250)
    """

    def value_of(self, tally: Tally, facts: Facts) -> Tensor:
        return _recalls(tally).mean(-1)


class _Lowest(TallyObjective):
    """The lowest of several rates, which by default are the recalls."""

    def __init__(self, *, sharpness: float | None = None) -> None:
        self.sharpness = None if sharpness is None else positive("sharpness", sharpness)

    def value_of(self, tally: Tally, facts: Facts) -> Tensor:
        return self._rates(tally, facts).amin(-1)

    def surrogate_of(self, tally: Tally, facts: Facts) -> Tensor:
        return self._soft_min(self._rates(tally, facts))

    def candidates_of(self, tally: Tally, facts: Facts) -> tuple[Tensor, Tensor]:
        return self._rates(tally, facts), self._trials(tally, facts)

    def _soft_min(self, values: Tensor) -> Tensor:
        default = _SHARP if values.shape[-1] <= _FEW_CLASSES else _SOFT
        sharpness = self.sharpness or default
        return -torch.logsumexp(-sharpness * values, -1) / sharpness

    def _rates(self, tally: Tally, facts: Facts) -> Tensor:
        return _recalls(tally.by_group(facts.groups) if self.needs_groups else tally)

    def _trials(self, tally: Tally, facts: Facts) -> Tensor:
        """Return how many independent samples each rate counts as."""
        if self.needs_groups:
            tally = tally.by_group(facts.groups)
        return _among(facts.trials(tally), tally.present)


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

    needs_groups = True

    def applies_to(self, group: Tally, facts: Facts) -> bool:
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

    def __init__(self, *, tail: Selection | None = None, sharpness: float | None = None) -> None:
        super().__init__(sharpness=sharpness)
        self.tail = as_selection("tail", tail)

    @property
    def reads_train_counts(self) -> bool:
        return self.tail is None

    def _rates(self, tally: Tally, facts: Facts) -> Tensor:
        means = [_among(tally.recall, mask).mean(-1) for mask in self._masks(tally, facts)]
        return torch.stack(means, -1)

    def _trials(self, tally: Tally, facts: Facts) -> Tensor:
        trials = facts.trials(tally) / facts.effects(tally).across_classes
        of_means = [
            mask.sum() ** 2 / (1 / _among(trials, mask)).sum(-1)
            for mask in self._masks(tally, facts)
        ]
        return torch.stack(of_means, -1)

    def _masks(self, tally: Tally, facts: Facts) -> list[Tensor]:
        """Return a mask of the head classes that have samples, and one of the tail, unless it is empty."""
        masks = facts.head_and_tail(self.tail, tally) & tally.present
        return [mask for mask in masks if mask.any()]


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

    def surrogate_of(self, tally: Tally, facts: Facts) -> Tensor:
        return self._soft_min(self._rates(tally, facts) * tally.size) / tally.size

    def _rates(self, tally: Tally, facts: Facts) -> Tensor:
        return _among(tally.predicted, tally.present)

    def _trials(self, tally: Tally, facts: Facts) -> Tensor:
        return facts.group_trials(tally)[..., 0]


class HMeanRecall(TallyObjective):
    """The harmonic mean of the classes' recalls, which weighs the weak classes most.

    Examples:
        >>> HMeanRecall()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.6000)
    """

    def value_of(self, tally: Tally, facts: Facts) -> Tensor:
        return 1 / (1 / _recalls(tally)).mean(-1)

    def surrogate_of(self, tally: Tally, facts: Facts) -> Tensor:
        return 1 / (1 / (_recalls(tally) + _LIFT)).mean(-1)


class GMeanRecall(TallyObjective):
    """The geometric mean of the classes' recalls, which lies between their harmonic and their plain mean.

    Examples:
        >>> GMeanRecall()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.6124)
    """

    def value_of(self, tally: Tally, facts: Facts) -> Tensor:
        return _recalls(tally).log().mean(-1).exp()

    def surrogate_of(self, tally: Tally, facts: Facts) -> Tensor:
        return (_recalls(tally) + _LIFT).log().mean(-1).exp()


class Accuracy(TallyObjective):
    """The share of correct predictions, at the class frequencies of the data that is scored.

    With several labels a sample, each label of a sample is one prediction, so this is 1 less the Hamming loss.

    Examples:
        >>> Accuracy()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.7000)
    """

    def value_of(self, tally: Tally, facts: Facts) -> Tensor:
        return tally.correct[..., 0]


class MicroF1(TallyObjective):
    """The F1 score of all labels' decisions together, so that common labels count most. Its name is "micro_f1".

    With one class a sample, it equals the accuracy.
    """

    def value_of(self, tally: Tally, facts: Facts) -> Tensor:
        return tally.micro_f1

    def title_for(self, facts: Facts) -> str:
        return "micro F1"


class ClassMean(TallyObjective):
    """The mean of one rate over the chosen classes. It leaves out those for which the rate has no meaning."""

    classes: tuple[int | str, ...] | None = None

    def __init__(self, classes: Selection | None = None) -> None:
        self.classes = as_selection("classes", classes)

    @abstractmethod
    def rates_of(self, tally: Tally) -> tuple[Tensor, Tensor]:
        """Return each class's rate, and whether it counts."""

    def chosen_of(self, tally: Tally, facts: Facts) -> list[int] | slice:
        """Return the index of the chosen classes."""
        if self.classes is None:
            return slice(None)
        return facts.class_indices(self.classes, tally.size)

    def value_of(self, tally: Tally, facts: Facts) -> Tensor:
        chosen = self.chosen_of(tally, facts)
        rates, counted = (part[..., 0, chosen] for part in self.rates_of(tally))
        return ratio((rates * counted).sum(-1), counted.sum(-1))

    def applies_to(self, group: Tally, facts: Facts) -> bool:
        return bool(group.support[0, self.chosen_of(group, facts)].any())

    def title_for(self, facts: Facts) -> str:
        if self.classes is None:
            return f"macro {self._rate_name(facts)}"
        names = [k if isinstance(k, str) else facts.class_name(k) for k in self.classes]
        return f"{self._rate_name(facts)} of {', '.join(names)}"

    def _rate_name(self, facts: Facts) -> str:
        return super().title_for(facts)


class Recall(ClassMean):
    """The mean recall, or sensitivity, of the chosen classes. Those that have no samples are left out.

    Args:
        classes: The classes, by index or name. By default, all.

    Examples:
        >>> Recall(0)(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.7500)

    Raises:
        ValueError: When it is scored, if a chosen class is unknown.
    """

    def rates_of(self, tally: Tally) -> tuple[Tensor, Tensor]:
        return tally.recall, tally.support > 0


class Precision(ClassMean):
    """The mean precision of the chosen classes. A class that occurs but is never predicted has 0.

    Args:
        classes: The classes, by index or name. By default, all that occur or are predicted.

    Examples:
        >>> Precision(1)(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.3333)

    Raises:
        ValueError: When it is scored, if a chosen class is unknown.
    """

    def rates_of(self, tally: Tally) -> tuple[Tensor, Tensor]:
        return tally.precision, tally.occurs


class Specificity(ClassMean):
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

    def rates_of(self, tally: Tally) -> tuple[Tensor, Tensor]:
        others = tally.totals - tally.support
        counted = others > 0
        if self.classes is None:
            counted = counted & tally.occurs
        return 1 - ratio(tally.predicted - tally.hits, others), counted

    def applies_to(self, group: Tally, facts: Facts) -> bool:
        has_others = group.totals > group.support
        return bool(has_others[0, self.chosen_of(group, facts)].any())


class FBeta(ClassMean):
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

    def __init__(self, beta: float = 1.0, classes: Selection | None = None) -> None:
        super().__init__(classes)
        self.beta = positive("beta", beta)

    def rates_of(self, tally: Tally) -> tuple[Tensor, Tensor]:
        whole = self.beta**2 * tally.support + tally.predicted
        return ratio((1 + self.beta**2) * tally.hits, whole), whole > 0

    def _rate_name(self, facts: Facts) -> str:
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


class CostMatrix(TallyObjective):
    """Minus the expected cost of a prediction, so that higher is better.

    Args:
        costs: K by K. ``costs[i][j]`` is the cost of predicting class j for a sample of class i.

    Raises:
        ValueError: If ``costs`` is not a square table of finite numbers.

    Examples:
        >>> CostMatrix([[0, 1], [5, 0]])(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(-0.7000)
    """

    reads_matrices = True

    def __init__(self, costs: Sequence[Sequence[float]] | Tensor) -> None:
        if isinstance(costs, Tensor):
            costs = costs.detach().cpu()  # MPS has no float64
        try:
            self.costs = torch.as_tensor(costs, dtype=torch.float64, device="cpu").clone()
        except (TypeError, ValueError) as error:
            raise UsageError(f"`costs` must be a square table of numbers: {error}") from error
        shape = tuple(self.costs.shape)
        if len(shape) != 2 or shape[0] != shape[1] or not self.costs.isfinite().all():
            raise UsageError(
                f"`costs` must be a square table of finite numbers, but has shape {shape}."
            )

    def value_of(self, tally: Tally, facts: Facts) -> Tensor:
        size = len(self.costs)
        if size != tally.size:
            raise UsageError(
                f"The cost matrix is {size} by {size}, but the model has {tally.size} classes. "
                "Give a row for each true class and a column for each predicted one."
            )
        assert tally.matrices is not None
        return -(self.costs.to(tally.matrices) * tally.matrices).sum((-3, -2, -1))

    def title_for(self, facts: Facts) -> str:
        return "minus expected cost"


def _recalls(tally: Tally) -> Tensor:
    return _among(tally.recall, tally.present)


def _among(values: Tensor, cells: Tensor) -> Tensor:
    """Return the values of the cells in a mask, in one dimension."""
    values = values.flatten(-2)
    return values if cells.all() else values[..., cells.flatten()]
