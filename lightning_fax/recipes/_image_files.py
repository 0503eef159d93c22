"""Reading images and masks as a viewer shows them, and cutting them to a square."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from lightning_fax._core.checks import UsageError


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        if str(path).lower().endswith((".heic", ".heif")):
            _register_heif(path)
        # Given a path, Pillow maps an uncompressed TIFF into memory, and then scrambles a rotated one.
        with open(path, "rb") as file, Image.open(file) as image:
            yield image
    except UsageError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        cause = "it is in no known format" if isinstance(error, UnidentifiedImageError) else error
        raise UsageError(
            f"Cannot read the image {path}: {getattr(error, 'strerror', None) or cause}. Repair it, or remove it."
        ) from error


def _register_heif(path: str | Path) -> None:
    try:
        import pillow_heif
    except ImportError as error:
        raise UsageError(f"The image {path} needs a Pillow plugin: `pip install pillow-heif`.") from error
    pillow_heif.register_heif_opener()


def read_image(path: str | Path) -> Tensor:
    """Return 8-bit RGB, (3, H, W), upright as a viewer shows it."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F" or (image.mode == "I" and stored.format == "TIFF"):
            raise UsageError(
                f"The image {path} holds 32-bit values, whose range is unknown. Save it with 8 or 16 bits."
            )
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip at 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return F.pil_to_tensor(image.convert("RGB"))


def read_mask(path: str | Path) -> Tensor:
    """Return booleans, (1, H, W). Foreground is whatever is not black, not transparent and not palette index 0."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.has_transparency_data and not image.mode.startswith("I"):  # 16 bits would be clipped
            with_alpha = image.convert("RGBA")
            image = image if image.mode == "P" and with_alpha.getchannel("A").getextrema()[0] else with_alpha
        values = np.atleast_3d(np.asarray(image.convert("RGB") if image.mode == "CMYK" else image))
        if image.mode == "RGBA":
            visible = values[..., -1:] > 0
            values = values[..., :-1] * visible
            values = values if values.any() or visible.all() else visible  # a black shape on a transparent ground
        if image.mode == "P":
            values = _palette_foreground(image, path)[..., None]
        threshold = values.max() / 2 if stored.format == "JPEG" else 0  # compression leaves noise around the edges
        mask = torch.from_numpy(values.max(2) > threshold)[None]
    if not mask.any():
        warnings.warn(f"The mask {path} marks nothing, so its focused image is blank. Paint the object.", stacklevel=1)
    return mask


def _palette_foreground(image: Image.Image, path: str | Path) -> np.ndarray:
    """Labelling tools give the ground index 0, in any colour. Editors paint it black, at any index."""
    by_index, by_colour = np.asarray(image) > 0, np.asarray(image.convert("RGB")).max(2) > 0
    if by_colour.all() or not by_colour.any():
        return by_index
    edge = np.concatenate([by_colour[0], by_colour[-1], by_colour[:, 0], by_colour[:, -1]])
    if by_colour[~by_index].any() and edge.mean() >= 0.5:
        raise UsageError(
            f"The ground of the mask {path} could be its palette's index 0, or its black part. "
            "Save it in gray, with a white object on black."
        )
    return by_colour


def upright_size(path: str | Path) -> tuple[int, int]:
    """Return (width, height) after EXIF rotation, which Pillow has already applied to a TIFF's size."""
    with _opened(path) as image:
        turned = image.format != "TIFF" and image.getexif().get(0x0112, 1) > 4
        return (image.height, image.width) if turned else image.size


def to_square(planes: Tensor, size: int, *, augment: bool, flip: bool) -> Tensor:
    """Return (C, size, size) in [0, 1]: the centre, or a random crop and flip. All planes move together."""
    if not augment:
        longest = 16 * min(planes.shape[-2:])  # scaled whole, a thin strip could fill the memory
        planes = F.center_crop(planes, [min(extent, longest) for extent in planes.shape[-2:]])
        return F.center_crop(F.resize(planes, [size]), [size, size]) / 255
    height, width = planes.shape[-2:]
    side = max(1, round(min(height, width) * float(torch.empty(()).uniform_(0.75, 1))))
    top, left = (int(torch.randint(extent - side + 1, ())) for extent in (height, width))
    cropped = F.resized_crop(planes, top, left, side, side, [size, size])
    return (cropped.flip(-1) if flip and torch.rand(()) < 0.5 else cropped) / 255
