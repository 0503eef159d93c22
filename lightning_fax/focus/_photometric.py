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
    """These focuses are linear, so they work alike on normalised and on plain images."""

    def _as_float(self, images: Any) -> Tensor:
        if not isinstance(images, Tensor) or images.ndim < 3:
            raise UsageError(
                f"{type(self).__name__} needs images whose last two dimensions are height and width, but the inputs "
                f"have {describe(images)}. Check `input_key`."
            )
        return images.to(torch.promote_types(images.dtype, torch.float32))

    def _as_inputs(self, values: Tensor, like: Tensor) -> Tensor:
        if not like.is_floating_point():
            values = values.round().clamp(torch.iinfo(like.dtype).min, torch.iinfo(like.dtype).max)
        return values.to(like.dtype)

    def _combined(self, own: Tensor, other: Tensor) -> Tensor:
        """Return the images ``own`` with what this focus removes from the images ``other``."""
        raise NotImplementedError

    def _swap(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        own, other = self._as_float(inputs), self._as_float(context.inputs(donors))
        low, high = torch.minimum(own.min(), other.min()), torch.maximum(own.max(), other.max())
        return context.with_inputs(
            batch, self._as_inputs(self._combined(own, other).clamp(low, high), inputs)
        )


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
        planes = F.pad(
            images.flatten(1, -3) if images.ndim > 3 else images[:, None], [radius] * 4, "reflect"
        )
        kernel = (-0.5 * (steps / self.sigma) ** 2).softmax(0).expand(planes.shape[1], 1, 1, -1)
        for weights in (kernel, kernel.mT):
            planes = F.conv2d(planes, weights, groups=planes.shape[1])
        return self._as_inputs(planes.reshape(inputs.shape), inputs)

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
        self.brightness, self.contrast = (
            number("brightness", brightness),
            positive("contrast", contrast),
        )
        self.per_channel = per_channel

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._as_inputs(
            self._exposed(self._as_float(inputs), self.contrast, self.brightness), inputs
        )

    def _combined(self, own: Tensor, other: Tensor) -> Tensor:
        return self._exposed(own, *self._exposure(other))

    def _exposure(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return each image's contrast and brightness."""
        first = 2 if self.per_channel and images.ndim > 3 else 1
        return torch.std_mean(images, tuple(range(first, images.ndim)), correction=0, keepdim=True)

    def _exposed(
        self, images: Tensor, contrast: Tensor | float, brightness: Tensor | float
    ) -> Tensor:
        own_contrast, own_brightness = self._exposure(images)
        return (images - own_brightness) / own_contrast.clamp_min(1e-6) * contrast + brightness
