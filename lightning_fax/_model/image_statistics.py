"""The brightness, colour and sharpness of the images that enter a model's first convolution."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_MOST_CHANNELS = 4
_LEAST_SIDE = 4


@contextmanager
def watching_images(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gets the statistics of each batch of images, while the model runs. It may stay empty.

    The convolution sees the images as the model prepares them, whichever field or argument they came in.
    """
    found: list[Tensor] = []
    first: list[nn.Module] = []

    def keep(layer: nn.Module, args: tuple[Any, ...]) -> None:
        first[:] = first or [layer]
        is_batch = layer is first[0] and args and args[0].ndim == 4
        if is_batch and min(args[0].shape[2:]) >= _LEAST_SIDE:
            found.append(_statistics(args[0].detach().float()))

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d) and layer.in_channels <= _MOST_CHANNELS:
                hooks.enter_context(layer.register_forward_pre_hook(keep))
        yield found


def _statistics(images: Tensor) -> Tensor:
    """Return each channel's mean, and the log variance of its values, its colour and its differences."""
    across = images[..., 1:] - images[..., :-1]
    down = images[:, :, 1:] - images[:, :, :-1]
    colour = images - images.mean(1, keepdim=True)
    finest = across[:, :, 1:] - across[:, :, :-1]
    variances = [part.var((2, 3)) for part in (images, colour, across, down, finest)]
    return torch.cat([images.mean((2, 3)), (torch.cat(variances, 1) + 1e-6).log() / 2], 1)
