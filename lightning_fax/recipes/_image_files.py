"""Reading images and masks as a viewer shows them, and making them square."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from lightning_fax._util.checks import UsageError

RESIZE_MODES = ("crop", "pad", "squash")
# The ratio of the sides. A 3:2 photo loses a third to the crop, and a 16:9 one nearly half.
_LONGEST_TO_CROP = 1.6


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
            f"Cannot read the image {path}: {getattr(error, 'strerror', None) or cause}. Repair "
            "it, or remove it."
        ) from error


def _register_heif(path: str | Path) -> None:
    try:
        import pillow_heif
    except ImportError as error:
        raise UsageError(
            f"The image {path} needs a Pillow plugin: `pip install pillow-heif`."
        ) from error
    pillow_heif.register_heif_opener()


def read_image(path: str | Path) -> Tensor:
    """Return 8-bit RGB, (3, H, W), as a viewer shows it: upright, and on white where it is transparent."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F" or (image.mode == "I" and stored.format == "TIFF"):
            raise UsageError(
                f"The image {path} holds 32-bit values, whose range is unknown. Save it with 8 "
                "or 16 bits."
            )
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip at 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.has_transparency_data:
            image = _on_white(image.convert("RGBA"), path)
        return F.pil_to_tensor(image.convert("RGB"))


def _on_white(image: Image.Image, path: str | Path) -> Image.Image:
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if shown.getcolors(1) and not image.getchannel("A").getcolors(1):
        raise UsageError(
            f"The image {path} is white on a transparent background, which would be read as "
            "blank. Save it with a dark background."
        )
    return shown


def read_mask(path: str | Path) -> Tensor:
    """Return booleans, (1, H, W). Foreground is whatever is not black, not transparent and not palette index 0."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        is_16_bit = image.mode.startswith("I")  # `convert` would clip it
        if image.has_transparency_data and not is_16_bit:
            with_alpha = image.convert("RGBA")
            # A palette in which nothing is fully transparent is read by its indices.
            if image.mode != "P" or not with_alpha.getchannel("A").getextrema()[0]:
                image = with_alpha
        values = np.atleast_3d(np.asarray(image.convert("RGB") if image.mode == "CMYK" else image))
        if image.mode == "RGBA":
            visible = values[..., -1:] > 0
            values = values[..., :-1] * visible
            if not values.any() and not visible.all():  # a black shape on a transparent ground
                values = visible
        if image.mode == "P":
            values = _palette_foreground(image, path)[..., None]
        # Compression leaves noise around the edges.
        threshold = values.max() / 2 if _is_lossy(stored, path) else 0
        mask = torch.from_numpy(values.max(2) > threshold)[None]
    if not mask.any():
        warnings.warn(
            f"The mask {path} marks nothing, so its focused image is blank. Paint the object.",
            stacklevel=1,
        )
    return mask


def _is_lossy(image: Image.Image, path: str | Path) -> bool:
    if image.format == "WEBP":  # Pillow does not say which of its two codecs was used
        return b"VP8L" not in Path(path).read_bytes()
    is_jpeg_inside = image.info.get("compression") in ("jpeg", "tiff_jpeg")
    return is_jpeg_inside or image.format in ("JPEG", "MPO", "AVIF", "HEIF")


def _palette_foreground(image: Image.Image, path: str | Path) -> np.ndarray:
    """Return the foreground of a palette mask.

    Labelling tools give the background index 0, in any colour. Image editors paint it black, at any index.
    """
    by_index = np.asarray(image) > 0
    by_colour = np.asarray(image.convert("RGB")).max(2) > 0
    if by_colour.all() or not by_colour.any():
        return by_index
    edge = np.concatenate([by_colour[0], by_colour[-1], by_colour[:, 0], by_colour[:, -1]])
    if by_colour[~by_index].any() and edge.mean() >= 0.5:
        raise UsageError(
            f"The background of the mask {path} could be its palette's index 0, or its black "
            "part. Save it in gray, with a white object on black."
        )
    return by_colour


def upright_size(path: str | Path) -> tuple[int, int]:
    """Return (width, height) after EXIF rotation, which Pillow has already applied to a TIFF's size."""
    with _opened(path) as image:
        turned = image.format != "TIFF" and image.getexif().get(0x0112, 1) > 4
        return (image.height, image.width) if turned else image.size


def loses_much_to_crop(sides: Sequence[int]) -> bool:
    return max(sides) > _LONGEST_TO_CROP * min(sides)


def to_square(
    planes: Tensor, size: int, resize: str = "crop", *, augment: bool = False, flip: bool = False
) -> Tensor:
    """Return (C, size, size) in [0, 1]. ``augment`` zooms and shifts at random. All planes move together."""
    if resize == "crop":
        square = _cropped(planes, size, augment)
    else:
        square = _whole(planes, size, resize, augment)
    if augment and flip and torch.rand(()) < 0.5:
        square = square.flip(-1)
    return square / 255


def _cropped(planes: Tensor, size: int, augment: bool) -> Tensor:
    if not augment:
        longest = 16 * min(planes.shape[-2:])  # scaled whole, a thin strip could fill the memory
        planes = F.center_crop(planes, [min(extent, longest) for extent in planes.shape[-2:]])
        return F.center_crop(F.resize(planes, [size]), [size, size])
    height, width = planes.shape[-2:]
    side = max(1, round(min(height, width) * float(torch.empty(()).uniform_(0.75, 1))))
    top, left = (int(torch.randint(extent - side + 1, ())) for extent in (height, width))
    return F.resized_crop(planes, top, left, side, side, [size, size])


def _whole(planes: Tensor, size: int, resize: str, augment: bool) -> Tensor:
    """Scale the whole image onto a black square. Augmentation only shrinks it, so that nothing is ever cut off."""
    longer = size * (float(torch.empty(()).uniform_(0.85, 1)) if augment else 1)
    sides = planes.shape[-2:]
    shares = [side / max(sides) if resize == "pad" else 1 for side in sides]
    height, width = (max(1, round(longer * share)) for share in shares)
    top, left = (
        int(torch.randint(room + 1, ())) if augment else room // 2
        for room in (size - height, size - width)
    )
    margins = [left, top, size - width - left, size - height - top]
    return F.pad(F.resize(planes, [height, width]), margins)
