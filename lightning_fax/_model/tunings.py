"""What ``apply`` or SelMix did to a model's head, and on which held-out rows."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._data.marks import Marks
from lightning_fax._model.changes import Changes

_ROUNDING = 0.02  # of a change; a model that was cast to 16 bits has moved by less


@dataclass(frozen=True, eq=False)
class Tuning:
    """One change of a head.

    Attributes:
        rows: The validation rows that it learned from.
        before: The tensors that it changed, by name, as they were.
        after: The same tensors afterwards.
        can_undo: Whether ``compare`` may go back to ``before``, as it may for one of its own remedies.
    """

    rows: Marks
    before: dict[str, Tensor]
    after: dict[str, Tensor]
    can_undo: bool

    @classmethod
    def between(
        cls, before: Mapping[str, Tensor], after: Mapping[str, Any], rows: Marks, can_undo: bool
    ) -> "Tuning | None":
        """Return the change from a ``snapshot`` to later weights, or None if there is none."""
        later = {name: _copied(after[name]) for name in before if name in after}
        changed = [name for name in later if _distance(before[name], later[name]) > 0]
        if not changed:
            return None
        return cls(
            rows,
            {name: before[name] for name in changed},
            {name: later[name] for name in changed},
            can_undo,
        )

    def drift(self, model: nn.Module) -> float:
        """Return how far the model has moved from ``after``, as a share of this change. At ``before``, it is 1."""
        tensors = self._tensors_in(model)
        if len(tensors) < len(self.after):
            return float("inf")
        moved = sum(_distance(tensors[name], after) for name, after in self.after.items())
        changed = sum(_distance(self.before[name], after) for name, after in self.after.items())
        return moved / changed

    def undo(self, model: nn.Module, changes: Changes) -> bool:
        """Give the model its earlier head until ``changes`` closes, if that can be done. Return whether it was."""
        if not self.can_undo or self.drift(model) > _ROUNDING:
            return False
        for name, tensor in self._tensors_in(model).items():
            changes.overwrite(tensor, self.before[name])
        return True

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"rows": self.rows.to_dict()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Tuning":
        return cls(
            Marks.from_dict(stored["rows"]),
            {name: _copied(values) for name, values in stored["before"].items()},
            {name: _copied(values) for name, values in stored["after"].items()},
            stored["can_undo"],
        )

    def _tensors_in(self, model: nn.Module) -> dict[str, Tensor]:
        """Find the changed tensors. The model may be a module around the one that was changed, or a part of it."""
        own = tensors_of(model)
        found = {}
        for name, after in self.after.items():
            alike = [
                tensor
                for other, tensor in own.items()
                if _names_match(name, other, name in own) and tensor.shape == after.shape
            ]
            if alike:
                found[name] = min(alike, key=lambda tensor: _distance(tensor, after))
        return found


def in_effect(tunings: Sequence[Tuning], model: nn.Module) -> tuple[Tuning, ...]:
    """Return the tunings up to the latest that the weights still show. Others may have been loaded or trained since."""
    remaining = list(tunings)
    while remaining and remaining[-1].drift(model) > 1 - _ROUNDING:
        remaining.pop()
    return tuple(remaining)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor)}


def snapshot(model: nn.Module, num_classes: int) -> dict[str, Tensor]:
    """Return a copy of every tensor that may belong to a head, which has a row for each class or a single one."""
    return {
        name: _copied(tensor)
        for name, tensor in tensors_of(model).items()
        if tensor.is_floating_point() and tensor.shape[:1] in ((), (1,), (num_classes,))
    }


def _names_match(name: str, other: str, is_exact: bool) -> bool:
    return name == other if is_exact else name.rpartition(".")[2] == other.rpartition(".")[2]


def _copied(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _distance(one: Tensor, other: Tensor) -> float:
    """A class may be switched off with a bias of minus infinity, which counts as no difference."""
    difference = one.detach().cpu().double() - other.double()
    return float(torch.linalg.vector_norm(difference.nan_to_num(0, 0, 0)))
