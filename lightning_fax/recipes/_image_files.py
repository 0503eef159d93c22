"""Reading images, masks and class names from the user's folders."""

import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.datasets.folder import IMG_EXTENSIONS
from torchvision.transforms.v2 import functional as F

from lightning_fax._core.checks import UsageError

_EXTENSIONS = (*IMG_EXTENSIONS, ".avif", ".gif", ".heic", ".heif", ".jfif")


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {path}: {error}. Repair it, or remove it.") from error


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
        values = np.atleast_3d(np.asarray(image.convert("RGB") if image.mode == "CMYK" else image))
        if "A" in image.getbands():
            visible = values[..., -1:] > 0
            values = values[..., :-1] * visible
            values = values if values.any() or visible.all() else visible  # a black shape on a transparent ground
        if image.mode == "P":  # an editor may give black any index
            black = np.asarray(image.convert("RGB")).max(2, keepdims=True) == 0
            values = ~black if black.any() and not black.all() else values
        threshold = values.max() / 2 if stored.format == "JPEG" else 0  # compression leaves noise around the edges
        mask = torch.from_numpy(values.max(2) > threshold)[None]
    if not mask.any():
        warnings.warn(f"The mask {path} marks nothing, so its focused image is blank. Paint the object.", stacklevel=1)
    return mask


def upright_size(path: str | Path) -> tuple[int, int]:
    """Return (width, height) after EXIF rotation."""
    with _opened(path) as image:
        turned = image.getexif().get(0x0112, 1) > 4
        return (image.height, image.width) if turned else image.size


def is_image_file(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def is_visible_image(path: Path, root: Path) -> bool:
    return is_image_file(path.name) and not any(is_hidden(part) for part in path.relative_to(root).parts)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def images_under(root: Path) -> list[Path]:
    return sorted(path for path in existing_folder(root).rglob("*") if is_visible_image(path, root))


def existing_folder(path: str | Path) -> Path:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise UsageError(f"There is no folder {str(path)!r}. Give its path, from the working directory or in full.")
    return folder


def clean(name: str) -> str:
    """macOS stores an accent as a character of its own."""
    return unicodedata.normalize("NFC", name).strip()


def to_square(planes: Tensor, size: int, *, augment: bool, flip: bool) -> Tensor:
    """Return (C, size, size) in [0, 1]: the centre, or a random crop and flip. All planes move together."""
    if not augment:
        return F.center_crop(F.resize(planes, [size]), [size, size]) / 255
    height, width = planes.shape[-2:]
    side = max(1, round(min(height, width) * float(torch.empty(()).uniform_(0.75, 1))))
    top, left = (int(torch.randint(extent - side + 1, ())) for extent in (height, width))
    cropped = F.resized_crop(planes, top, left, side, side, [size, size])
    return (cropped.flip(-1) if flip and torch.rand(()) < 0.5 else cropped) / 255
