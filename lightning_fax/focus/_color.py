"""Focuses for a shortcut in colour."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._core.checks import UsageError
from lightning_fax.focus._base import BatchFocus, FocusContext, describe, per_channel

_ROUNDING = 0.02  # how far low-precision inputs may stray from [0, 1]


class _ColorFocus:
    def __init__(self, *, mean: Sequence[float] | None = None, std: Sequence[float] | None = None) -> None:
        if (mean is None) != (std is None):
            raise UsageError("Give both `mean` and `std` of your normalisation, or neither.")
        self.mean, self.std = mean, std

    def _to_colors(self, images: Any) -> Tensor:
        if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[1] != 3:
            raise UsageError(
                f"{type(self).__name__} needs RGB images of shape (N, 3, H, W), but the inputs have "
                f"{describe(images)}. Check `input_key`, or pass a focus of your own."
            )
        if not images.is_floating_point():
            return images / 255
        if self.mean is None or self.std is None:
            return images
        return images * per_channel("std", self.std, images) + per_channel("mean", self.mean, images)

    def _to_inputs(self, colors: Tensor, like: Tensor) -> Tensor:
        if not like.is_floating_point():
            return (colors * 255).round().to(like.dtype)
        if self.mean is None or self.std is None:
            return colors
        return (colors - per_channel("mean", self.mean, like)) / per_channel("std", self.std, like)


class Grayscale(_ColorFocus):
    """Replace each RGB image by its luminance (ITU-R 601), in all three channels.

    Args:
        mean: The per-channel mean, if the inputs are normalised. Without it the hue still goes, but the result is
            gray only in normalised units.
        std: The per-channel standard deviation that goes with ``mean``.
    """

    def __call__(self, inputs: Tensor) -> Tensor:
        red, green, blue = self._to_colors(inputs).split(1, dim=1)
        gray = (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
        return self._to_inputs(gray, inputs).expand_as(inputs)


class RandomColor(_ColorFocus, BatchFocus):
    """Redraw each image's colour, so that the model sees colour that says nothing of the class.

    The brightest channel of each pixel, scaled so that the image peaks at 1, is multiplied by one colour drawn
    uniformly from the RGB cube. That suits a one-colour object on a dark ground: digits, glyphs, line art, stained
    cells. A photograph becomes a tinted monochrome, unlike any full input; use colour jitter as the focus there.

    Args:
        mean: The per-channel mean, if the inputs are normalised. Otherwise they must be in [0, 1], or 8-bit.
        std: The per-channel standard deviation that goes with ``mean``.
    """

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        brightness = self._to_colors(inputs).amax(1, keepdim=True)
        peak = brightness.amax((2, 3), keepdim=True).clamp_min(1e-4)
        color = torch.rand(len(inputs), 3, 1, 1, generator=context.generator)
        color = color.to(brightness, non_blocking=brightness.is_cuda)
        return context.with_inputs(batch, self._to_inputs(brightness * (color / peak), inputs))

    def _check_values(self, batch: Any, context: FocusContext) -> None:
        low, high = (float(value) for value in self._to_colors(context.inputs(batch)).aminmax())
        if low < -_ROUNDING or high > 1 + _ROUNDING:
            raise UsageError(
                f"RandomColor needs colours in [0, 1], but the inputs run from {low:.3g} to {high:.3g}. "
                "If they are normalised, pass the same values as `RandomColor(mean=..., std=...)`."
            )
