"""Focuses for a shortcut in colour."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import rows
from lightning_fax._util.checks import UsageError, fraction, number
from lightning_fax.focus._base import (
    ROUNDING,
    BatchFocus,
    FocusContext,
    Normalized,
    beside,
    describe,
)

# A pixel below this share of its image's mean has too little light to show a hue.
_DARK = 0.1


class _ColorFocus(Normalized):
    """The base class of the focuses that work on RGB colours in [0, 1], whatever the inputs' units are."""

    def swap_removed_part(self, batch: Any, donors: Any, context: FocusContext) -> Any:
        """Give each pixel's luminance the donor's hue and saturation there, or its mean ones where it is dark."""
        inputs = context.inputs(batch)
        own = self._to_colors(inputs)
        other = rows.fitted(self._to_colors(context.inputs(donors)), inputs.shape[1:])
        luminance = _luminance(own)
        lit = other + _DARK * other.mean((2, 3), keepdim=True) + 1e-4
        tinted = (luminance * lit / _luminance(lit)).clamp(0, 1)
        # Values outside [0, 1] are in unknown units, in which only differences have a meaning.
        shifted = luminance + other - _luminance(other)
        swapped = torch.where(_are_colors(own) & _are_colors(other), tinted, shifted)
        return context.with_inputs(batch, self._to_inputs(swapped, inputs))

    def check_values(self, batch: Any, context: FocusContext) -> None:
        """Refuse normalised images. Grayscale works in any units, so it is not asked."""
        low, high = map(float, self._to_colors(context.inputs(batch)).aminmax())
        if low < -ROUNDING or high > 1 + ROUNDING:
            name = type(self).__name__
            raise UsageError(
                f"{name} needs colours in [0, 1], but the inputs run from {low:.3g} to "
                f"{high:.3g}. If they are normalised, pass the same values as "
                f"`{name}(mean=..., std=...)`."
            )

    def _to_colors(self, images: Any) -> Tensor:
        if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[1] != 3:
            raise UsageError(
                f"{type(self).__name__} needs RGB images of shape (N, 3, H, W), but the inputs "
                f"have {describe(images)}. Check `input_key`, or pass a focus of your own."
            )
        return self.denormalize(images) if images.is_floating_point() else images / 255

    def _to_inputs(self, colors: Tensor, like: Tensor) -> Tensor:
        if like.is_floating_point():
            return self._normalize(colors, like)
        return (colors * 255).round().to(like.dtype)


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
        color = beside(brightness, color, brightness.dtype)
        return context.with_inputs(batch, self._to_inputs(brightness * (color / peak), inputs))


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
        self.brightness = fraction("brightness", brightness)
        self.contrast = fraction("contrast", contrast)
        self.saturation = fraction("saturation", saturation)
        self.hue = number("hue", hue, 0, 0.5)

    def __call__(self, batch: Any, context: FocusContext) -> Any:
        inputs = context.inputs(batch)
        colors = self._to_colors(inputs)
        strengths = torch.tensor([self.brightness, self.contrast, self.saturation, self.hue])
        drawn = (2 * torch.rand(len(inputs), 4, generator=context.generator) - 1) * strengths
        drawn = beside(colors, drawn, colors.dtype)
        brightness, contrast, saturation, hue = drawn.T[..., None, None, None]

        colors = (colors * (1 + brightness)).clamp(0, 1)
        mean_gray = _luminance(colors).mean((2, 3), keepdim=True)
        colors = (colors + contrast * (colors - mean_gray)).clamp(0, 1)
        colors = (colors + saturation * (colors - _luminance(colors))).clamp(0, 1)
        if self.hue:
            colors = _turn_hue(colors, hue)
        return context.with_inputs(batch, self._to_inputs(colors, inputs))


def _are_colors(values: Tensor) -> Tensor:
    """Return whether all values lie in [0, 1]. The answer is a tensor, so that nothing waits for the device."""
    return ((values - 0.5).abs() <= 0.5 + ROUNDING).all()


def _luminance(colors: Tensor) -> Tensor:
    red, green, blue = colors.split(1, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _turn_hue(colors: Tensor, turn: Tensor) -> Tensor:
    """Convert to HSV, add ``turn`` to the hue as a share of the circle, and convert back."""
    red, green, blue = colors.split(1, dim=1)
    value = colors.amax(1, keepdim=True)
    chroma = value - colors.amin(1, keepdim=True)
    # The hue is counted in sixths of the circle, from the strongest channel.
    not_red = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, not_red) / chroma.clamp_min(1e-6) + 6 * turn
    phases = torch.cat([sixths + 5, sixths + 3, sixths + 1], dim=1) % 6
    return value - chroma * torch.minimum(phases, 4 - phases).clamp(0, 1)
