"""The full form of a focus, which sees the whole batch."""

import pickle
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fax._data import fields, rows
from lightning_fax._data.fields import Key
from lightning_fax._util.checks import UsageError

ROUNDING = 0.02  # how far low-precision colours may stray from [0, 1]


@dataclass(frozen=True)
class FocusContext:
    """What a ``BatchFocus`` is told about the batch that it gets. ``FaXDataModule`` makes one for each batch.

    Attributes:
        alpha: How far the full inputs have been let back in, from 0 to 1.
        generator: A CPU generator that is seeded for this batch and process. Draw your random numbers from it, so
            that a resumed run draws the same ones.
        input_key: The batch field that holds the inputs.
        target_keys: The batch fields that hold the targets.

    Examples:
        >>> context = FocusContext(alpha=0.0, generator=torch.Generator())
        >>> context.with_inputs(("image", "label"), "gray image")
        ('gray image', 'label')
    """

    alpha: float
    generator: torch.Generator
    input_key: Key = 0
    target_keys: tuple[Key, ...] = (1,)

    def inputs(self, batch: Any) -> Any:
        """Return the batch's input field."""
        return fields.get(batch, self.input_key, "input_key")

    def with_inputs(self, batch: Any, inputs: Any) -> Any:
        """Return a batch of the same type with other inputs."""
        return fields.replace(batch, {self.input_key: inputs})


class BatchFocus(ABC):
    """The base class for a focus that needs more than the inputs: other fields of the batch, random draws or alpha.

    Implement ``__call__`` to return the fully focused batch. ``FaXDataModule`` then mixes or blends it with the full
    one.

    Attributes:
        changes_targets: Set this to True in a focus that rewrites the targets. Each batch is then either focused or
            left as it is, as a whole, and the blending and mirroring strategies are refused.

    Examples:
        >>> class SubtractBaseline(BatchFocus):
        ...     def __call__(self, batch, context):
        ...         return context.with_inputs(batch, context.inputs(batch) - batch[2])
        >>> batch = torch.tensor([[5.0]]), torch.tensor([1]), torch.tensor([[2.0]])
        >>> SubtractBaseline()(batch, FocusContext(0.0, torch.Generator()))[0]
        tensor([[3.]])
    """

    changes_targets: bool = False

    @abstractmethod
    def __call__(self, batch: Any, context: FocusContext) -> Any:
        """Return the focused batch, with the same fields."""

    def clean(self, batch: Any, context: FocusContext) -> Any:
        """Return a batch that is left unfocused. With ``changes_targets``, give its targets the focused ones' form."""
        return batch

    def _check_values(self, batch: Any, context: FocusContext) -> None:  # noqa: B027
        """Run the checks that wait for the device. Only a fit's first batch gets them."""

    def _swap(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        """Return ``batch``, each row with the removed part of its row in ``donors``. Neither is changed.

        A random focus already shows that part meaning nothing, and a difference of two draws is no input at all.
        """
        before = _random_states(context)
        focused = self(with_copied_inputs(batch, context), context)
        if before != _random_states(context):
            return focused
        full, bare = (
            context.inputs(donors),
            context.inputs(self(with_copied_inputs(donors, context), context)),
        )
        return context.with_inputs(batch, _with_removed_part(context.inputs(focused), full, bare))


class Normalized:
    """For a focus that works on colours, and so must undo the inputs' normalisation and do it again."""

    def __init__(
        self, *, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
    ) -> None:
        if (mean is None) != (std is None):
            raise UsageError("Give both `mean` and `std` of your normalisation, or neither.")
        if std is not None and not (torch.as_tensor(std) > 0).all():
            raise UsageError(f"`std` must be above 0, but is {std!r}.")
        self.mean, self.std = mean, std

    def _undone(self, inputs: Tensor) -> Tensor:
        if self.mean is None or self.std is None or not inputs.is_floating_point():
            return inputs
        return inputs * per_channel("std", self.std, inputs) + per_channel(
            "mean", self.mean, inputs
        )

    def _redone(self, values: Tensor, like: Tensor) -> Tensor:
        if self.mean is None or self.std is None or not like.is_floating_point():
            return values
        return (values - per_channel("mean", self.mean, like)) / per_channel("std", self.std, like)


def with_copied_inputs(batch: Any, context: FocusContext) -> Any:
    """A focus may work in place, so it gets a copy."""
    return context.with_inputs(batch, map_tensors(Tensor.clone, context.inputs(batch)))


def map_tensors(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """Apply ``function`` to matching tensors. An input field may be a container, such as a tokeniser's output."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if not rows.is_container(first):
        return first
    keys = fields.keys_of(first)
    if any(not fields.has_fields(other) or fields.keys_of(other) != keys for other in others):
        raise UsageError(f"The focus must return inputs with the same fields as it got: {keys}.")
    return fields.replace(
        first,
        {
            key: map_tensors(function, *(fields.get(part, key) for part in (first, *others)))
            for key in keys
        },
    )


def _random_states(context: FocusContext) -> bytes:
    return pickle.dumps(
        (context.generator.get_state().numpy(), np.random.get_state(), random.getstate())
    )


def _with_removed_part(focused: Any, donor: Any, bare_donor: Any) -> Any:
    def swap(own: Tensor, full: Tensor, bare: Tensor) -> Tensor:
        full, bare = (rows.fitted(tensor, own.shape[1:]) for tensor in (full, bare))
        if own.dtype == torch.uint8:
            return (own.short() + full - bare).clamp(0, 255).byte()
        # Where both were given one fill, the donor's value is exact, even if it is NaN or an id.
        summed = own + (full - bare) if own.is_floating_point() else full
        return torch.where(
            (full == bare) | bare.isnan(), own, torch.where(own == bare, full, summed)
        )

    return map_tensors(swap, focused, donor, bare_donor)


def per_channel(name: str, values: float | Sequence[float], like: Tensor) -> Tensor:
    """Return one number, or one for each channel, as a tensor that broadcasts over the batch ``like``."""
    tensor = torch.tensor(values, dtype=like.dtype).reshape(-1, *[1] * (like.ndim - 2))
    if len(tensor) not in (1, like.shape[1]):
        raise UsageError(
            f"`{name}` has {len(tensor)} values, but the inputs have {like.shape[1]} channels. "
            "Give one value, or one for each channel."
        )
    return tensor.to(like.device, non_blocking=like.is_cuda)


def beside(like: Tensor, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
    """Return ``values`` as a tensor on the device of ``like``, without waiting for that device."""
    return torch.as_tensor(values, dtype=dtype).to(like.device, non_blocking=like.is_cuda)


def describe(value: Any) -> str:
    return (
        f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    )
