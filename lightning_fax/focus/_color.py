"""Focuses for a shortcut in colour."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import rows
from lightning_fax._util.checks import UsageError, fraction, number
from lightning_fax.focus._base import ROUNDING, BatchFocus, FocusContext, Normalized, describe

_DARK = 0.1  # of an image's mean; a pixel below it has too little light to show a hue


class _ColorFocus(Normalized):
    def _to_colors(self, images: Any) -> Tensor:
        if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[1] != 3:
            raise UsageError(
                f"{type(self).__name__} needs RGB images of shape (N, 3, H, W), but the inputs have "
                f"{describe(images)}. Check `input_key`, or pass a focus of your own."
            )
        return self._undone(images) if images.is_floating_point() else images / 255

    def _to_inputs(self, colors: Tensor, like: Tensor) -> Tensor:
        return (
            self._redone(colors, like)
            if like.is_floating_point()
            else (colors * 255).round().to(like.dtype)
        )

    def _check_range(self, images: Any) -> None:
        low, high = (float(value) for value in self._to_colors(images).aminmax())
        if low < -ROUNDING or high > 1 + ROUNDING:
            name = type(self).__name__
            raise UsageError(
                f"{name} needs colours in [0, 1], but the inputs run from {low:.3g} to {high:.3g}. "
                f"If they are normalised, pass the same values as `{name}(mean=..., std=...)`."
            )

    def _swap(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        """Give each pixel's luminance the donor's hue and saturation there, or its mean ones where it is dark."""
        inputs = context.inputs(batch)
        own, other = (
            self._to_colors(inputs),
            rows.fitted(self._to_colors(context.inputs(donors)), inputs.shape[1:]),
        )
        lit = other + _DARK * other.mean((2, 3), keepdim=True) + 1e-4
        tinted = (_luminance(own) * lit / _luminance(lit)).clamp(0, 1)
        # Values outside [0, 1] are in unknown units, in which only differences have a meaning.
        are_colors = (
            torch.maximum((own - 0.5).abs(), (other - 0.5).abs()) <= 0.5 + ROUNDING
        ).all()
        swapped = torch.where(are_colors, tinted, _luminance(own) + other - _luminance(other))
        return context.with_inputs(batch, self._to_inputs(swapped, inputs))


class Grayscale(_ColorFocus):
    """Remove colour: replace each RGB image by its luminance (ITU-R 601), in all three channels.

    Inside ``Swapped``, each image keeps its luminance and gets the hue and saturation of another.

    Args:
        mean: The mean of each channel, if the inputs are normalised. Without it the hue is still removed, but the
            result is gray only in normalised units.
        std: The standard deviation of each channel, to go with ``mean``.

    Raises:
        ValueError: When it is called on anything but images of shape (N, 3, H, W).

    Examples:
        >>> red = torch.tensor([1.0, 0.0, 0.0]).view(1, 3, 1, 1)
        >>> Grayscale()(red).flatten()
        tensor([0.2990, 0.2990, 0.2990])
    """

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._to_inputs(_luminance(self._to_colors(inputs)), inputs).expand_as(inputs)


class RandomColor(_ColorFocus, BatchFocus):
    """Give each image one random colour, so that colour says nothing about the class.

    The brightest channel of each pixel, scaled so that the image peaks at 1, is multiplied by a colour that is drawn
    uniformly from the RGB cube. This suits an object of one colour on a dark background, such as digits, line art or
    stained cells. It turns a photograph into a tinted monochrome, so use ``ColorJitter`` for photographs.

    Args:
        mean: The mean of each channel, if the inputs are normalised. Otherwise they must be in [0, 1], or 8-bit.
        std: The standard deviation of each channel, to go with ``mean``.

    Raises:
        ValueError: When the inputs are not images of shape (N, 3, H, W), or are normalised and ``mean`` is missing.

    Examples:
        >>> white = torch.ones(2, 3, 1, 1)
        >>> (colored,) = RandomColor()((white,), FocusContext(0.0, torch.Generator()))
        >>> torch.equal(colored[0], colored[1])
        False
    """

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        brightness = self._to_colors(inputs).amax(1, keepdim=True)
        peak = brightness.amax((2, 3), keepdim=True).clamp_min(1e-4)
        color = torch.rand(len(inputs), 3, 1, 1, generator=context.generator)
        color = color.to(brightness, non_blocking=brightness.is_cuda)
        return context.with_inputs(batch, self._to_inputs(brightness * (color / peak), inputs))

    def _check_values(self, batch: Any, context: FocusContext) -> None:
        self._check_range(context.inputs(batch))


class ColorJitter(_ColorFocus, BatchFocus):
    """Change each image's brightness, contrast, saturation and hue at random, in that order.

    This suits a colour cast in photographs. The steps are those of torchvision's ``ColorJitter``, but each image of
    the batch gets its own random draws.

    Args:
        brightness: The brightness is multiplied by a factor drawn uniformly from [1 - brightness, 1 + brightness].
        contrast: The same for the contrast.
        saturation: The same for the saturation.
        hue: The hue turns by up to this share of the colour circle, in either direction. 0.5 gives any hue.
        mean: The mean of each channel, if the inputs are normalised. Otherwise they must be in [0, 1], or 8-bit.
        std: The standard deviation of each channel, to go with ``mean``.

    Raises:
        ValueError: If ``hue`` is outside [0, 0.5] or another strength is outside [0, 1]. Also when the inputs are not
            images of shape (N, 3, H, W), or are normalised and ``mean`` is missing.

    Examples:
        >>> gray = torch.full((2, 3, 1, 1), 0.5)
        >>> (jittered,) = ColorJitter(brightness=0.2)((gray,), FocusContext(0.0, torch.Generator()))
        >>> bool((jittered - 0.5).abs().max() <= 0.1)
        True
    """

    def __init__(
        self,
        *,
        brightness: float = 0.4,
        contrast: float = 0.4,
        saturation: float = 0.4,
        hue: float = 0.5,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        super().__init__(mean=mean, std=std)
        self.brightness, self.contrast = (
            fraction("brightness", brightness),
            fraction("contrast", contrast),
        )
        self.saturation, self.hue = fraction("saturation", saturation), number("hue", hue, 0, 0.5)

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        colors = self._to_colors(inputs)
        reach = torch.tensor([self.brightness, self.contrast, self.saturation, self.hue])
        drawn = (2 * torch.rand(len(inputs), 4, generator=context.generator) - 1) * reach
        brighter, harder, richer, turn = drawn.T[..., None, None, None].to(
            colors, non_blocking=colors.is_cuda
        )
        colors = (colors * (1 + brighter)).clamp(0, 1)
        colors = (
            colors + harder * (colors - _luminance(colors).mean((2, 3), keepdim=True))
        ).clamp(0, 1)
        colors = (colors + richer * (colors - _luminance(colors))).clamp(0, 1)
        return context.with_inputs(
            batch, self._to_inputs(_turned(colors, turn) if self.hue else colors, inputs)
        )

    def _check_values(self, batch: Any, context: FocusContext) -> None:
        self._check_range(context.inputs(batch))


def _luminance(colors: Tensor) -> Tensor:
    red, green, blue = colors.split(1, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _turned(colors: Tensor, turn: Tensor) -> Tensor:
    """Add ``turn`` to the hue of HSV. ``sixths`` is the hue in sixths of the circle."""
    red, green, blue = colors.split(1, dim=1)
    value = colors.amax(1, keepdim=True)
    chroma = value - colors.amin(1, keepdim=True)
    not_red = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, not_red) / chroma.clamp_min(1e-6) + 6 * turn
    phases = torch.cat([sixths + 5, sixths + 3, sixths + 1], dim=1) % 6
    return value - chroma * torch.minimum(phases, 4 - phases).clamp(0, 1)
