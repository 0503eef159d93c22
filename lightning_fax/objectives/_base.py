"""The protocol that every objective follows."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_fax.objectives._classes import Classes

TOLERANCE = 1e-9  # a violation below this is rounding


@dataclass(frozen=True)
class FloorCheck:
    """One constrained rate, such as "recall of cat", against its floor."""

    name: str
    value: float
    floor: float

    @property
    def met(self) -> bool:
        return self.floor - self.value < TOLERANCE


class Objective(ABC):
    """A score of the joint confusion matrix: K by K, rows true, summing to 1. Higher is better.

    A plain function of that matrix works too. Subclass this to add a smooth surrogate or a violation.
    """

    _classes = Classes()

    @abstractmethod
    def __call__(self, confusion: Tensor) -> Tensor:
        """Return the true value, by which rounds are ranked."""

    def surrogate(self, confusion: Tensor) -> Tensor:
        """Return the stand-in whose gradient gives the gains. It needs a finite gradient at zero recall."""
        return self(confusion)

    def violation(self, confusion: Tensor) -> Tensor:
        """Return how far constraints are broken. Rounds rank by least violation first."""
        return confusion.new_zeros(())

    def bind(
        self,
        train_counts: Iterable[int] | None = None,
        class_names: Iterable[str] | None = None,
        *,
        sample_size: int | None = None,
    ) -> Self:
        """Return a copy that knows the data. Fine-tuning and ``evaluate`` call this for you.

        Args:
            train_counts: Each class's number of training samples, which tells head from tail.
            class_names: Each class's name.
            sample_size: The number of samples behind the confusion matrix, for floors with a ``confidence``.
        """
        bound, known = copy.copy(self), self._classes
        bound._classes = Classes(
            known.train_counts if train_counts is None else tuple(int(count) for count in train_counts),
            known.names if class_names is None else tuple(str(name) for name in class_names),
            known.sample_size if sample_size is None else sample_size,
        )
        return bound

    def _floor_checks(self, confusion: Tensor) -> list[FloorCheck]:
        return []

    @property
    def _title(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(self).__name__).lower()


class FunctionObjective(Objective):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, confusion: Tensor) -> Tensor:
        try:
            return self.function(confusion)
        except (RuntimeError, TypeError):  # it may hold tensors on the model's device; any other error comes again
            with _OnDevice(confusion.device):
                return self.function(confusion)

    @property
    def _title(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return "objective" if name == "<lambda>" else name


class _OnDevice(TorchFunctionMode):
    """Brings every operand to one device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self._moved(args), **{name: self._moved(value) for name, value in (kwargs or {}).items()})

    def _moved(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._moved, value))
        return value.to(self.device) if isinstance(value, Tensor) else value
