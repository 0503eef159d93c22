"""The audit of images, and of anything else with a height and a width, such as spectrograms."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.findings import Example, focus_config
from lightning_fax._audit.inputs import Attribute, Candidate, Inputs, cut_points
from lightning_fax._audit.pictures import images_in, thumbnail
from lightning_fax._audit.regions import Box, BoxSearch, usual_pull
from lightning_fax._audit.swaps import Swaps
from lightning_fax._data import fields
from lightning_fax._data.fields import Key

_SMALLEST_SIDE = 8
_SMALLEST_TEXTURED = 16  # in a smaller image, the fine texture is the object itself
_FINGERPRINT_SIZE = (16, 16)
_INSPECTED = 256  # images that show the usual exposure, and whether there is colour or a mask
_ORIENTATION_TAG = 0x0112
_UNREADABLE = (OSError, ValueError, Image.DecompressionBombError)

# The two ends of each measure that `Images.describe` returns.
_EXTREMES = (
    ("darkest", "brightest"),
    ("lowest-contrast", "highest-contrast"),
    ("blurriest", "sharpest"),
    ("least colourful", "most colourful"),
    ("bluest", "reddest"),
    ("tallest", "widest"),
)


class Images(Inputs):
    """Tensors whose last two dimensions are a height and a width."""

    tried = "boxes and strips, the border, colour, exposure and fine texture"
    copy_distance = 0.35
    can_show = True

    def accepts(self, batch: Any) -> bool:
        values = self.values(batch)
        has_planes = isinstance(values, Tensor) and values.ndim >= 3
        return has_planes and min(values.shape[-2:]) >= _SMALLEST_SIDE

    def fingerprints(self, batch: Any) -> Tensor:
        return _fingerprints(self._planes(batch))

    def describe(self, batch: Any) -> Tensor:
        planes = self._planes(batch)
        gray = planes.mean(1)
        contrast, brightness = torch.std_mean(gray, (1, 2))
        sharpness = _roughness(gray, order=2) / _roughness(gray, order=1).clamp_min(1e-9)
        colourfulness = redness = torch.zeros_like(brightness)
        if planes.shape[1] == 3:
            colour = planes - gray[:, None]
            colourfulness = colour.abs().mean((1, 2, 3))
            redness = (colour[:, 0] - colour[:, 2]).mean((1, 2))
        aspect = torch.full_like(brightness, gray.shape[2] / gray.shape[1])
        measures = [brightness, contrast, sharpness, colourfulness, redness, aspect]
        return torch.stack(measures, 1).round(decimals=5).cpu()

    def attributes(self, descriptions: list[Any], files: Sequence[str]) -> Iterator[Attribute]:
        measures = torch.cat(descriptions).T
        # Resizing has often given all the inputs one shape, and only the files still differ.
        if ratios := _aspect_ratios(files):
            measures[-1] = torch.tensor(ratios)
        for measure, (lowest, highest) in zip(measures, _EXTREMES, strict=True):
            for values, name in ((measure, lowest), (-measure, highest)):
                for level in cut_points(values, (0.1, 0.25, 0.5)):
                    members = values <= level
                    share = float(members.float().mean())
                    if share < 1:
                        yield Attribute(f"the {name} {share:.0%} of the images", members)

    def candidates(self, swaps: Swaps, notes: list[str]) -> Iterator[Candidate]:
        if self.key is None:
            yield from self._whole_image_parts(swaps.pool, notes)
        else:
            notes.append(
                f"The images in {self.key!r} are one of several inputs, so only their regions "
                "were tried."
            )

        search = BoxSearch(swaps, self._planes(swaps.pool), self.key)
        height, width = search.size
        for border in {max(1, min(height, width) // fraction) for fraction in (16, 8)}:
            share = 1 - search.share(Box(border, border, height - border, width - border))
            name = f"the border ({border} {'pixel' if border == 1 else 'pixels'} wide)"
            config = focus_config("Hide", border=border, key=self.key)
            yield Candidate(name, config, usual_pull(share / 4), preference=1.1 - 1.2 * share)

        for box in search.strongest_boxes():
            yield self._box_part(box, search)

        # With two classes, a box that is tied to one of them is tied to both.
        box, label = search.box_of_one_class()
        if len(swaps.predicted.unique()) > 2 and search.share(box) < 0.2:
            part = self._box_part(box, search)
            donors = swaps.predicted == label
            yield replace(part, usual_pull=part.usual_pull + 0.25, preference=0.3, donors=donors)

    def example(self, batch: Any, caption: str, part: Candidate | None = None) -> Example:
        images = images_in(self.values(batch))
        if images is None:
            images = self.values(batch).flatten(0, -3)[:, None]  # each plane as a gray image
        region = part.argument("region") if part else None
        return Example(caption, thumbnail(images[0], region))

    def _whole_image_parts(self, pool: Any, notes: list[str]) -> Iterator[Candidate]:
        """Yield colour, exposure, fine texture and the background, as far as these images have them."""
        images = self.values(pool)[:_INSPECTED]
        contrasts, brightnesses = torch.std_mean(images.flatten(1).float(), 1)
        exposure = {
            "brightness": round(float(brightnesses.mean()), 3),
            "contrast": round(float(contrasts.mean()), 3) or 1.0,
        }
        has_colour = images.ndim == 4 and images.shape[1] == 3 and not _are_gray(images)
        if has_colour:
            config = focus_config("FixedExposure", **exposure, per_channel=True)
            yield Candidate("colour and exposure together", config, 0.25, preference=0.8)
        yield Candidate("exposure", focus_config("FixedExposure", **exposure), usual_pull=0.2)
        if has_colour:
            yield Candidate("colour", focus_config("Grayscale"), usual_pull=0.25)
        else:
            notes.append("The images are not in RGB colour, so colour was not tried.")

        if min(images.shape[-2:]) >= _SMALLEST_TEXTURED:
            yield Candidate("fine texture", focus_config("Blur", sigma=1.0), usual_pull=0.2)
        else:
            notes.append(
                f"The images are under {_SMALLEST_TEXTURED} pixels a side, so fine texture was "
                "not tried."
            )

        mask_key = self._mask_key(pool)
        if mask_key is not None:
            config = focus_config("Foreground", mask_key=mask_key)
            yield Candidate("the background", config, usual_pull=0.25, preference=1.5)
        else:
            notes.append(
                "The batches have no masks, so the background was tried only as boxes and as the "
                "border."
            )

    def _box_part(self, box: Box, search: BoxSearch) -> Candidate:
        config = focus_config("Hide", region=box.region, key=self.key)
        usual = usual_pull(search.share(box))
        return Candidate(box.name(*search.size), config, usual, preference=1.4)

    def _mask_key(self, pool: Any) -> Key | None:
        """Return the key of the batch's field that holds a mask for each image, if there is one."""
        size = self.values(pool).shape[-2:]
        for key in fields.keys_of(pool):
            if self.layout.has_extra(pool, key) and _are_masks(fields.get(pool, key), size):
                return key
        return None

    def _planes(self, batch: Any) -> Tensor:
        """Return the images as floats of the shape (N, C, H, W)."""
        values = self.values(batch)
        return values.reshape(len(values), -1, *values.shape[-2:]).float()


class ChannelsLastImages(Images):
    """Images of the shape (N, H, W, C). They get no parts, as the focuses work on the last two dimensions."""

    tried = ""
    why_no_parts = (
        "The images have their channels last, so no parts were tried. That needs the shape "
        "(N, C, H, W)."
    )

    def accepts(self, batch: Any) -> bool:
        values = self.values(batch)
        return images_in(values) is not None and min(values.shape[1:3]) >= _SMALLEST_SIDE

    def _planes(self, batch: Any) -> Tensor:
        return self.values(batch).movedim(3, 1).float()


def file_fingerprints(files: Iterable[str]) -> Tensor | None:
    """Return the fingerprints of images before any random crop or flip, or None if a file is no image."""
    planes = []
    try:
        for file in files:
            with Image.open(file) as image:
                image.draft("L", (128, 128))  # a JPEG is then decoded at a fraction of its size
                gray = ImageOps.exif_transpose(image).convert("F")
            planes.append(np.asarray(gray.resize(_FINGERPRINT_SIZE, Image.Resampling.BILINEAR)))
    except _UNREADABLE:
        return None
    return _fingerprints(torch.tensor(np.stack(planes))[:, None])


def _fingerprints(planes: Tensor) -> Tensor:
    """Return tiny gray versions of images. Resizing, compression and exposure hardly change them."""
    tiny = F.adaptive_avg_pool2d(planes.mean(1, keepdim=True), _FINGERPRINT_SIZE).flatten(1)
    return tiny - tiny.mean(1, keepdim=True)


def _aspect_ratios(files: Iterable[str]) -> list[float]:
    """Return each image's width over its height, from the files' headers, or none if a file is no image."""
    ratios = []
    try:
        for file in files:
            with Image.open(file) as image:
                width, height = image.size
                is_turned = image.format == "JPEG" and image.getexif().get(_ORIENTATION_TAG, 1) > 4
            ratios.append(height / width if is_turned else width / height)
    except _UNREADABLE:
        return []
    return ratios


def _roughness(gray: Tensor, order: int) -> Tensor:
    """Return the mean size of each image's differences of some order, down and across."""
    down, across = (gray.diff(order, dim).abs().mean((1, 2)) for dim in (1, 2))
    return down + across


def _are_gray(images: Tensor) -> bool:
    """Return whether the three channels are one gray image, each perhaps with a normalisation of its own."""
    channels = images.transpose(0, 1).flatten(1)[:, ::7].double()
    return bool((channels.corrcoef().nan_to_num(1) > 1 - 1e-5).all())


def _are_masks(values: Any, size: Sequence[int]) -> bool:
    """Return whether there is one plane for each image, and nearly all its values are 0 or the maximum."""
    if not isinstance(values, Tensor) or values.shape[1:] not in (size, (1, *size)):
        return False
    some = values[:_INSPECTED].float()
    is_zero = some == 0
    is_extreme = is_zero | (some == some.max())
    return bool(is_zero.any() and some.any() and is_extreme.float().mean() > 0.8)
