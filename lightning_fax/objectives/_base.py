"""The protocol that every objective follows."""

import copy
import math
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import UsageError
from lightning_fax.objectives._checks import NO_SAMPLES as NO_SAMPLES
from lightning_fax.objectives._checks import TOLERANCE as TOLERANCE
from lightning_fax.objectives._checks import (
    FloorCheck as FloorCheck,  # pickles of format versions 1 and 2 look here
)
from lightning_fax.objectives._classes import Classes

Part = Literal["__call__", "surrogate", "violation"]


class Objective(ABC):
    """A score of the joint confusion matrix, where higher is better.

    The matrix is K by K, with a row for each true class, and sums to 1. A plain function of it works wherever an
    objective does. Subclass this to add a smooth ``surrogate``, a ``violation``, or groups.

    Examples:
        >>> class FewFalseAlarms(Objective):
        ...     def __call__(self, confusion):
        ...         return confusion.trace() - 2 * confusion[0, 1]
        >>> FewFalseAlarms()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.3000)
    """

    _classes = Classes()

    @abstractmethod
    def __call__(self, confusion: Tensor) -> Tensor:
        """Return the value of a joint confusion matrix, by which results are ranked."""

    def surrogate(self, confusion: Tensor) -> Tensor:
        """Return a smooth stand-in for the value. Its gradient steers the tuning, and must be finite at zero recall."""
        return self(confusion)

    def violation(self, confusion: Tensor) -> Tensor:
        """Return by how much the constraints are not met. Results are ranked by the least violation first."""
        return confusion.new_zeros(())

    @property
    def needs_groups(self) -> bool:
        """Whether it takes a G by K by K matrix (group, true, predicted), which sums to 1 as a whole."""
        return False

    def bind(
        self,
        train_counts: Iterable[int] | None = None,
        class_names: Iterable[str] | None = None,
        *,
        sample_size: int | None = None,
        group_names: Iterable[str] | None = None,
    ) -> Self:
        """Return a copy that knows the data. Fine-tuning and ``evaluate`` call this for you.

        Args:
            train_counts: Each class's number of training samples, which tells head from tail.
            class_names: Each class's name.
            sample_size: The number of samples behind the confusion matrix, for a ``confidence``.
            group_names: Each group's name.

        Returns:
            The copy. What is not given stays as it was.
        """
        known = self._classes
        return self._knowing(
            train_counts=known.train_counts
            if train_counts is None
            else tuple(map(int, train_counts)),
            names=known.names if class_names is None else tuple(map(str, class_names)),
            sample_size=known.sample_size if sample_size is None else sample_size,
            group_names=known.group_names if group_names is None else tuple(map(str, group_names)),
        )

    def _knowing(self, **facts: Any) -> Self:
        """Return a copy with these fields of ``Classes`` changed."""
        bound = copy.copy(self)
        bound._classes = replace(self._classes, **facts)
        return bound

    def _on_tally(self, part: Part, tally: Tally) -> Tensor:
        """Return what the method ``part`` gives for each classifier of the tally."""
        if part == "violation" and type(self).violation is Objective.violation:
            return tally.hits.new_zeros(tally.hits.shape[:-2])
        if self.needs_groups and not isinstance(
            self, VectorizedObjective
        ):  # the built-in ones do this themselves
            tally = tally.by_group(self._classes.overlap)
        assert tally.matrices is not None, "the caller asks `_reads_matrices`"
        matrices = tally.matrices if self.needs_groups else tally.matrices.sum(-3)

        def one(matrix: Tensor) -> Tensor:
            try:
                return _one_number(self, getattr(self, part)(matrix))
            except (
                ZeroDivisionError
            ):  # Python's floats, for a class with no samples or no predictions
                return matrix.new_full((), math.nan)

        if tally.hits.ndim == 2:
            return one(matrices)
        try:
            with warnings.catch_warnings(action="ignore"):
                return torch.vmap(one)(matrices)
        except (
            Exception
        ):  # masks, branches and NumPy cannot be batched; a real fault comes up again
            return torch.stack([one(matrix) for matrix in matrices])

    @property
    def _reads_matrices(self) -> bool:
        return True

    @property
    def _has_floors(self) -> bool:
        return type(self).violation is not Objective.violation

    def _scores_group(self, group: Tally) -> bool:
        """Whether the value means anything for this group alone."""
        return not self.needs_groups

    def _minimum_over(self, tally: Tally) -> tuple[Tensor, Tensor] | None:
        """Where the value is the lowest of several rates, return those, and how many samples each counts as."""
        return None

    def _relaxed(self, tally: Tally) -> tuple[Tensor, Tensor]:
        """Return the surrogate without the floors' penalty, and by how much each floor is broken (below 0: met)."""
        return self._on_tally("surrogate", tally), tally.hits.new_zeros(0)

    def _floor_checks(self, tally: Tally) -> list[FloorCheck]:
        return []

    @property
    def _title(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(self).__name__).lower()


class VectorizedObjective(Objective):
    """The base of the built-in objectives, which score many classifiers at once."""

    def __call__(self, confusion: Tensor) -> Tensor:
        return self._vectorized_value(_tally_for(self, confusion))

    def surrogate(self, confusion: Tensor) -> Tensor:
        return self._vectorized_surrogate(_tally_for(self, confusion))

    def violation(self, confusion: Tensor) -> Tensor:
        return self._vectorized_violation(_tally_for(self, confusion))

    @abstractmethod
    def _vectorized_value(self, tally: Tally) -> Tensor: ...

    def _vectorized_surrogate(self, tally: Tally) -> Tensor:
        return self._on_tally("__call__", tally)

    def _vectorized_violation(self, tally: Tally) -> Tensor:
        return tally.hits.new_zeros(tally.hits.shape[:-2])

    def _on_tally(self, part: Part, tally: Tally) -> Tensor:
        if self._overrides(part):
            return super()._on_tally(part, tally)
        own = {"surrogate": self._vectorized_surrogate, "violation": self._vectorized_violation}
        return own.get(part, self._vectorized_value)(
            tally if self.needs_groups else tally.pooled()
        )

    @property
    def _reads_matrices(self) -> bool:
        return any(map(self._overrides, ("__call__", "surrogate", "violation")))

    @property
    def _has_floors(self) -> bool:
        return self._overrides("violation")

    def _overrides(self, part: str) -> bool:
        """Whether a user's subclass has its own method, which then counts."""
        return getattr(type(self), part) is not getattr(VectorizedObjective, part)


class FunctionObjective(Objective):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, confusion: Tensor) -> Tensor:
        try:
            return self.function(confusion)
        except (
            RuntimeError,
            TypeError,
        ):  # it may hold tensors on the model's device; any other error comes again
            with _OnDevice(confusion.device):
                return self.function(confusion)

    @property
    def _title(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return "objective" if name == "<lambda>" else name


def check_groups(objective: Objective, has_groups: bool) -> None:
    """Refuse an objective that needs groups, where the data has none."""
    if objective.needs_groups and not has_groups:
        raise UsageError(
            f"The objective ({objective._title}) or one of its constraints is about groups, but the data has none. "
            "Set `group_key` to the batch field that holds them, or give `groups`, with an entry for each sample."
        )


def _tally_for(objective: Objective, joint: Tensor) -> Tally:
    """Return the tally of one K by K or G by K by K matrix, with its groups only if the objective reads them."""
    check_groups(objective, joint.ndim == 3)
    return Tally.of(joint) if objective.needs_groups else Tally.of(joint).pooled()


def bind_nested(objective: Objective, known: Classes) -> Objective:
    """Bind an objective that sits inside another. A user's own ``bind`` need not know of groups."""
    groups: dict[str, Any] = {"group_names": known.group_names} if objective.needs_groups else {}
    size = None if known.sample_size is None else round(known.sample_size)
    bound = objective.bind(known.train_counts, known.names, sample_size=size, **groups)
    if known.design_effects is None and not known.picked:
        return bound
    return bound._knowing(
        sample_size=known.sample_size, design_effects=known.design_effects, picked=known.picked
    )


def with_group_names(objective: Objective, names: Sequence[str] | None) -> Objective:
    """Tell the objective the groups' names, without going through a user's own ``bind``."""
    return Objective.bind(objective, group_names=names) if names else objective


def _one_number(objective: Objective, result: Any) -> Tensor:
    if not isinstance(result, Tensor):
        result = torch.as_tensor(math.nan if result is None else result, dtype=torch.float64)
    if result.numel() != 1:
        raise UsageError(
            f"The objective ({objective._title}) must give one number, but gave {result}."
        )
    return result.reshape(())


class _OnDevice(TorchFunctionMode):
    """Brings every operand to one device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(
            *self._moved(args),
            **{name: self._moved(value) for name, value in (kwargs or {}).items()},
        )

    def _moved(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._moved, value))
        return value.to(self.device) if isinstance(value, Tensor) else value
