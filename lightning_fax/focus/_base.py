"""The base classes of the focuses, and the helpers that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields, rows
from lightning_fax._data.fields import Key
from lightning_fax._data.setting_up import generator_states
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

    def check_values(self, batch: Any, context: FocusContext) -> None:  # noqa: B027
        """Run the checks that have to wait for the device. Only the first batch gets them."""

    def swap_removed_part(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        """Return ``batch``, each row with the removed part of its row in ``donors``. Neither argument is changed."""
        before = _random_states(context)
        focused = apply_to_copy(self, batch, context)
        if _random_states(context) != before:
            # A random focus already makes that part meaningless, and the difference between two
            # of its draws would not look like any input.
            return focused
        swapped = rows.map_tensors(
            _add_removed_part,
            context.inputs(focused),
            context.inputs(donors),
            context.inputs(apply_to_copy(self, donors, context)),
        )
        return context.with_inputs(batch, swapped)


class Normalized:
    """The base class of the built-in focuses that may have to undo the inputs' normalisation and apply it again."""

    def __init__(
        self, *, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
    ) -> None:
        if (mean is None) != (std is None):
            raise UsageError("Give both `mean` and `std` of your normalisation, or neither.")
        if std is not None and not (torch.as_tensor(std) > 0).all():
            raise UsageError(f"`std` must be above 0, but is {std!r}.")
        self.mean = mean
        self.std = std

    def denormalize(self, inputs: Tensor) -> Tensor:
        """Return the inputs in their original colours."""
        if self.mean is None or not inputs.is_floating_point():
            return inputs
        std = per_channel("std", self.std, inputs)
        return inputs * std + per_channel("mean", self.mean, inputs)

    def _normalize(self, colors: Tensor, like: Tensor) -> Tensor:
        if self.mean is None or not like.is_floating_point():
            return colors
        return (colors - per_channel("mean", self.mean, like)) / per_channel("std", self.std, like)


def apply_to_copy(focus: BatchFocus, batch: Any, context: FocusContext) -> Any:
    """Return the focused batch. The focus gets a copy of the inputs, so it may work in place."""
    copied = rows.map_tensors(Tensor.clone, context.inputs(batch))
    return focus(context.with_inputs(batch, copied), context)


def per_channel(name: str, values: Any, like: Tensor) -> Tensor:
    """Return one number, or one for each channel, as a tensor that broadcasts over the batch ``like``."""
    tensor = beside(like, values, like.dtype).reshape(-1, *[1] * (like.ndim - 2))
    if len(tensor) not in (1, like.shape[1]):
        raise UsageError(
            f"`{name}` has {len(tensor)} values, but the inputs have {like.shape[1]} channels. "
            "Give one value, or one for each channel."
        )
    return tensor


def beside(like: Tensor, values: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Return ``values`` as a tensor on the device of ``like``, without waiting for that device."""
    return torch.as_tensor(values, dtype=dtype).to(like.device, non_blocking=like.is_cuda)


def describe(value: Any) -> str:
    """Return a tensor's shape, or another value's type, for a message."""
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def _random_states(context: FocusContext) -> tuple[bytes, bytes]:
    return context.generator.get_state().numpy().tobytes(), generator_states()


def _add_removed_part(focused: Tensor, donor: Tensor, focused_donor: Tensor) -> Tensor:
    """Return focused + donor - focused_donor, as far as the dtype allows."""
    donor = rows.fitted(donor, focused.shape[1:])
    focused_donor = rows.fitted(focused_donor, focused.shape[1:])
    if focused.dtype == torch.uint8:
        return (focused.short() + donor - focused_donor).clamp(0, 255).byte()
    # Other integers are ids, which cannot be added.
    summed = focused + (donor - focused_donor) if focused.is_floating_point() else donor
    # Where both got the same fill, take the donor's value exactly, even if it is NaN.
    swapped = torch.where(focused == focused_donor, donor, summed)
    nothing_removed = (donor == focused_donor) | focused_donor.isnan()
    return torch.where(nothing_removed, focused, swapped)
