"""Focuses for a shortcut in how an image was taken: its fine texture, or its exposure."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data import rows
from lightning_fax._util.checks import UsageError, number, positive
from lightning_fax.focus._base import FocusContext, Normalized, describe


class _Photometric(Normalized):
    """The base class of the linear focuses, which work alike on normalised and on plain images."""

    def swap_removed_part(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        own = self._as_float(inputs)
        other = self._as_float(context.inputs(donors))
        # The units are unknown, so stay within the values that occur.
        low = torch.minimum(own.min(), other.min())
        high = torch.maximum(own.max(), other.max())
        swapped = self._combined(own, other).clamp(low, high)
        return context.with_inputs(batch, _with_dtype(swapped, inputs.dtype))

    def _combined(self, own: Tensor, other: Tensor) -> Tensor:
        """Return the images ``own`` with what this focus removes from the images ``other``."""
        raise NotImplementedError

    def _as_float(self, images: Any) -> Tensor:
        if not isinstance(images, Tensor) or images.ndim < 3:
            raise UsageError(
                f"{type(self).__name__} needs images whose last two dimensions are height and "
                f"width, but the inputs have {describe(images)}. Check `input_key`."
            )
        return images.to(torch.promote_types(images.dtype, torch.float32))


class Blur(_Photometric):
    """Remove fine texture, such as a scanner's noise pattern or traces of compression, with a Gaussian blur.

    Inside ``Swapped``, each blurred image gets the fine texture that the blur removes from another image.

    Args:
        sigma: The standard deviation of the Gaussian, in pixels.

    Raises:
        ValueError: If ``sigma`` is not above 0, or when the inputs are not images.

    Examples:
        >>> stripes = torch.tensor([0.0, 1.0]).repeat(1, 1, 16, 8)
        >>> round(float(Blur(sigma=1.0)(stripes)[0, 0, 8, 8]), 1)
        0.5
    """

    def __init__(self, sigma: float = 1.0) -> None:
        super().__init__()
        self.sigma = positive("sigma", sigma)

    def __call__(self, inputs: Tensor) -> Tensor:
        images = self._as_float(inputs)
        radius = min(math.ceil(3 * self.sigma), min(images.shape[-2:]) - 1)
        steps = torch.arange(-radius, radius + 1, dtype=images.dtype, device=images.device)
        planes = images.reshape(len(images), -1, *images.shape[-2:])
        planes = F.pad(planes, [radius] * 4, "reflect")
        channels = planes.shape[1]
        # A Gaussian is separable: blur along the rows, and then along the columns.
        kernel = (-0.5 * (steps / self.sigma) ** 2).softmax(0).expand(channels, 1, 1, -1)
        planes = F.conv2d(planes, kernel, groups=channels)
        planes = F.conv2d(planes, kernel.mT, groups=channels)
        return _with_dtype(planes.reshape(inputs.shape), inputs.dtype)

    def _combined(self, own: Tensor, other: Tensor) -> Tensor:
        return self(own) + rows.fitted(other - self(other), own.shape[1:])


class FixedExposure(_Photometric):
    """Remove differences in exposure: give every image the same brightness and contrast.

    Inside ``Swapped``, each image gets the brightness and contrast of another image in place of fixed ones.

    Args:
        brightness: The mean that each image gets, over its pixels and channels, in the inputs' own units.
        contrast: The standard deviation that each image gets, in the same units.
        per_channel: Whether to set them for each channel separately, which also removes the image's overall tint.

    Raises:
        ValueError: If ``contrast`` is not above 0, or when the inputs are not images.

    Examples:
        >>> dark = torch.tensor([[[[0.0, 0.1]]]])
        >>> FixedExposure(brightness=0.5, contrast=0.25)(dark).flatten()
        tensor([0.2500, 0.7500])
    """

    def __init__(
        self, *, brightness: float = 0.5, contrast: float = 0.2, per_channel: bool = False
    ) -> None:
        super().__init__()
        self.brightness = number("brightness", brightness)
        self.contrast = positive("contrast", contrast)
        self.per_channel = per_channel

    def __call__(self, inputs: Tensor) -> Tensor:
        standardized = self._standardized(self._as_float(inputs))
        return _with_dtype(standardized * self.contrast + self.brightness, inputs.dtype)

    def _combined(self, own: Tensor, other: Tensor) -> Tensor:
        contrast, brightness = self._exposure(other)
        return self._standardized(own) * contrast + brightness

    def _standardized(self, images: Tensor) -> Tensor:
        contrast, brightness = self._exposure(images)
        return (images - brightness) / contrast.clamp_min(1e-6)

    def _exposure(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return each image's contrast and brightness."""
        first = 2 if self.per_channel and images.ndim > 3 else 1
        return torch.std_mean(images, tuple(range(first, images.ndim)), correction=0, keepdim=True)


def _with_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        values = values.round().clamp(limits.min, limits.max)
    return values.to(dtype)
