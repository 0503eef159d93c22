"""What an audit reads from image files themselves, which the model's inputs no longer show."""

from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lightning_fax._audit.images import FINGERPRINT_SIDE, fingerprints_of

_UNREADABLE = (OSError, ValueError, Image.DecompressionBombError)


def file_fingerprints(files: Iterable[str]) -> Tensor | None:
    """Return the fingerprints of the images before any random crop or flip, or None if a file is no image."""

    def tiny(file: str) -> Tensor:
        with Image.open(file) as image:
            image.draft(
                "L", (8 * FINGERPRINT_SIDE,) * 2
            )  # a JPEG is then decoded at a fraction of its size
            gray = ImageOps.exif_transpose(image).convert("F")
        return torch.tensor(
            np.asarray(gray.resize((FINGERPRINT_SIDE,) * 2, Image.Resampling.BILINEAR))
        )

    try:
        return fingerprints_of(torch.stack([tiny(file) for file in files])[:, None])
    except _UNREADABLE:
        return None


def aspect_ratios(files: Iterable[str]) -> list[float] | None:
    """Return each image's width over its height, from the files' headers, or None if a file is no image."""

    def ratio(file: str) -> float:
        with Image.open(file) as image:
            is_turned = (
                image.format == "JPEG" and image.getexif().get(0x0112, 1) > 4
            )  # the orientation tag
            return image.height / image.width if is_turned else image.width / image.height

    try:
        return [ratio(file) for file in files]
    except _UNREADABLE:
        return None
