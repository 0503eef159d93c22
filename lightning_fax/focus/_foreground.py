"""The focus for a shortcut in the background."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields, rows
from lightning_fax._util.checks import UsageError
from lightning_fax.focus._base import BatchFocus, FocusContext, describe, per_channel


class Foreground(BatchFocus):
    """Remove the background: keep what a mask marks, and fill the rest with one value.

    Inside ``Swapped``, each foreground is put on the background of another sample.

    Args:
        mask_key: The batch field with the masks, of shape (N, H, W), (N, 1, H, W) or that of the inputs. Every value
            other than 0 marks foreground. List the field in the wrapper's ``drop_keys`` to hide it from your module.
        fill: The background's value, or one value for each channel. After normalisation, black is ``-mean / std``.

    Raises:
        ValueError: When the batch has no such field, or the masks do not fit the inputs.

    Examples:
        >>> batch = torch.ones(1, 1, 1, 3), torch.tensor([0]), torch.tensor([[[0, 1, 0]]])
        >>> Foreground(mask_key=2)(batch, FocusContext(0.0, torch.Generator()))[0].flatten().tolist()
        [0.0, 1.0, 0.0]
    """

    def __init__(self, mask_key: int | str, fill: float | Sequence[float] = 0.0) -> None:
        self.mask_key, self.fill = mask_key, fill

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        keep = foreground_of(fields.get(batch, self.mask_key, "mask_key"), inputs)
        return context.with_inputs(
            batch, torch.where(keep, inputs, per_channel("fill", self.fill, inputs))
        )

    def _swap(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        """Put each foreground on the donor's background, in which its mean colour covers the donor's own object."""
        inputs, other = context.inputs(batch), context.inputs(donors)
        keep = foreground_of(fields.get(batch, self.mask_key, "mask_key"), inputs)
        hole = foreground_of(fields.get(donors, self.mask_key), other)
        cover = per_channel("fill", self.fill, inputs)
        if inputs.ndim > 2:
            area = (~hole).flatten(2).sum(2)
            mean = other.masked_fill(hole, 0).flatten(2).sum(2, dtype=torch.float32) / area
            shape = (len(other), -1, *[1] * (other.ndim - 2))
            cover = torch.where(area.view(shape) > 0, mean.view(shape).to(other.dtype), cover)
        background = rows.fitted(torch.where(hole, cover, other), inputs.shape[1:])
        return context.with_inputs(batch, torch.where(keep, inputs, background))


def foreground_of(mask: Any, inputs: Any) -> Tensor:
    """Return ``mask`` as booleans that broadcast over ``inputs``."""
    if isinstance(mask, Tensor) and isinstance(inputs, Tensor) and inputs.ndim > 1:
        one_channel = (len(inputs), 1, *inputs.shape[2:])
        shaped = mask.unsqueeze(1) if 1 < mask.ndim == inputs.ndim - 1 else mask
        if shaped.shape == inputs.shape or (inputs.ndim > 2 and shaped.shape == one_channel):
            return shaped != 0
    raise UsageError(
        f"The masks have {describe(mask)}, which does not fit inputs of {describe(inputs)}. "
        "Check `mask_key`, and resize and crop each mask together with its image."
    )
