"""Thumbnails of a model's inputs."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

_SIDE = 192
_SMALLEST = 4
_OUTLINE = "#ff9d00"
_LOSSLESS = 64  # up to this size, single pixels matter, so they are kept exactly


def images_in(inputs: Any) -> Tensor | None:
    """Return a batch's inputs as (N, 1 or 3, H, W), or None if they do not look like images."""
    if not isinstance(inputs, Tensor) or inputs.ndim != 4:
        return None
    images = inputs if inputs.shape[1] in (1, 3) else inputs.movedim(3, 1)
    if images.shape[1] in (1, 3) and min(images.shape[2:]) >= _SMALLEST:
        return images
    return None


def displayable(images: Tensor) -> Tensor:
    """Scale normalised images to fit into [0, 1], all by the same amount."""
    low = min(float(images.min()), 0)
    high = max(float(images.max()), 1)
    return (images - low) / (high - low)


def thumbnail(image: Tensor, region: Sequence[int] | None = None) -> str:
    """Return an image as a data URL. ``region`` is the (top, left, height, width) of a box to outline."""
    values = image.detach().cpu().float().nan_to_num(0, 0, 0)
    if image.dtype is torch.uint8:
        values = values / 255
    pixels = (displayable(values) * 255).round().byte().expand(3, -1, -1)
    picture = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    kind = "png" if max(picture.size) <= _LOSSLESS else "jpeg"
    picture.thumbnail((_SIDE, _SIDE))
    if region is not None:
        picture = ImageOps.contain(picture, (_SIDE, _SIDE), Image.Resampling.NEAREST)
        top, left, height, width = (side * picture.width / image.shape[-1] for side in region)
        corners = (left, top, left + width - 1, top + height - 1)
        ImageDraw.Draw(picture).rectangle(corners, outline=_OUTLINE, width=2)
    buffer = io.BytesIO()
    picture.save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
