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

    Inside ``Swapped``, each foreground is put on the background of another sample, whose object is painted over.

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
        self.mask_key = mask_key
        self.fill = fill

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        is_object = self._mask(batch, inputs)
        fill = per_channel("fill", self.fill, inputs)
        return context.with_inputs(batch, torch.where(is_object, inputs, fill))

    def swap_removed_part(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        is_object = self._mask(batch, inputs)
        background = self._background(donors, context.inputs(donors))
        background = rows.fitted(background, inputs.shape[1:])
        return context.with_inputs(batch, torch.where(is_object, inputs, background))

    def _mask(self, batch: Any, inputs: Any) -> Tensor:
        return foreground_of(fields.get(batch, self.mask_key, "mask_key"), inputs)

    def _background(self, batch: Any, images: Tensor) -> Tensor:
        """Return the images with each object covered by the mean colour of its background."""
        is_object = self._mask(batch, images)
        cover = per_channel("fill", self.fill, images)
        if images.ndim > 2:
            pixels = tuple(range(2, images.ndim))
            area = (~is_object).sum(pixels, keepdim=True)
            total = images.masked_fill(is_object, 0).sum(pixels, keepdim=True, dtype=torch.float32)
            cover = torch.where(area > 0, (total / area).to(images.dtype), cover)
        return torch.where(is_object, cover, images)


def foreground_of(mask: Any, inputs: Any) -> Tensor:
    """Return ``mask`` as booleans that broadcast over ``inputs``."""
    if isinstance(mask, Tensor) and isinstance(inputs, Tensor) and inputs.ndim > 1:
        lacks_channels = 1 < mask.ndim == inputs.ndim - 1
        shaped = mask.unsqueeze(1) if lacks_channels else mask
        one_channel = (len(inputs), 1, *inputs.shape[2:])
        if shaped.shape == inputs.shape or (inputs.ndim > 2 and shaped.shape == one_channel):
            return shaped != 0
    raise UsageError(
        f"The masks have {describe(mask)}, which does not fit inputs of {describe(inputs)}. "
        "Check `mask_key`, and resize and crop each mask together with its image."
    )
