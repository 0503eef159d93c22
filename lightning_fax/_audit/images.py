"""The audit of images, and of anything else with a height and a width, such as spectrograms."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.augmented import Mark, shows_moved_mark
from lightning_fax._audit.findings import Example, focus_config
from lightning_fax._audit.inputs import Attribute, Candidate, Inputs, cut_points
from lightning_fax._audit.pictures import images_in, thumbnail
from lightning_fax._audit.regions import SMALL_SHARE, Box, BoxSearch, usual_pull
from lightning_fax._audit.swaps import Swaps
from lightning_fax._data import fields
from lightning_fax._data.fields import Key

_SMALLEST_SIDE = 8
_SMALLEST_TEXTURED = 16  # in a smaller image, the fine texture is the object itself
_FINGERPRINT_SIZE = (16, 16)
_INSPECTED = 256  # images that show the usual exposure, and whether there is colour or a mask
_SEARCH_SIDE = 96
_CHUNK = 2**22  # the most values to compute with at once, since each step makes a copy
_FEWEST_OF_A_SPLIT = 16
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
    copies_sought = (
        "the same image, also if it is resized, mirrored or turned by a right angle, but not if "
        "it is cropped or tilted"
    )
    can_show = True

    def accepts(self, batch: Any) -> bool:
        values = self.values(batch)
        has_planes = isinstance(values, Tensor) and values.ndim >= 3
        return has_planes and min(values.shape[-2:]) >= _SMALLEST_SIDE

    def fingerprints(self, batch: Any) -> Tensor:
        return self._computed(_fingerprints, batch)

    def describe(self, batch: Any) -> Tensor:
        return self._computed(self._measures, batch)

    def _measures(self, planes: Tensor) -> Tensor:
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
        size = self.values(swaps.pool).shape[-2:]
        reduced = min(size[0], _SEARCH_SIDE), min(size[1], _SEARCH_SIDE)
        small = self._computed(partial(F.adaptive_avg_pool2d, output_size=reduced), swaps.pool)
        if self.key is None:
            yield from self._whole_image_parts(swaps.pool, small, notes)
        else:
            notes.append(
                f"The images in {self.key!r} are one of several inputs, so only their regions "
                "were tried."
            )

        search = BoxSearch(swaps, small, size, self.key)
        height, width = size
        widths = {max(1, min(size) // cells): cells for cells in (16, 8)}
        for border, cells in widths.items():
            share = 1 - search.share(Box(border, border, height - border, width - border))
            yield Candidate(
                f"the border ({border} {'pixel' if border == 1 else 'pixels'} wide)",
                focus_config("Hide", border=border, key=self.key),
                usual_pull(share / 4),
                preference=1.1 - 1.2 * share,
                share=share,
                summary=partial(self._computed, partial(_outer_ring, cells)),
            )

        yield from self._box_parts(swaps, search, small, notes)

    def _box_parts(
        self, swaps: Swaps, search: BoxSearch, small: Tensor, notes: list[str]
    ) -> Iterator[Candidate]:
        """Yield the boxes of a search. If augmentation moves a mark, search the validation images in its place."""
        unaugmented = None
        if swaps.is_validation.long().bincount(minlength=2).min() >= _FEWEST_OF_A_SPLIT:
            unaugmented = BoxSearch(swaps, small, search.size, self.key, swaps.is_validation)
            if shows_moved_mark(swaps, unaugmented):
                search = unaugmented

        boxes = []
        for box in search.strongest_boxes():
            boxes.append(box)
            yield self._box_part(swaps, search, box, None, notes)
        of_one_class = search.box_of_one_class()
        if of_one_class and not search.is_piece_of_tag(of_one_class[0]):
            yield self._box_part(swaps, search, *of_one_class, notes)

        # A tag that hardly pulls may still predict the label.
        clearest = unaugmented or search
        tag = clearest.tied_box()
        is_known = any(
            box.overlaps(tag) and search.share(box) <= 2 * search.share(tag) for box in boxes
        )
        if search.share(tag) <= SMALL_SHARE and not is_known:
            yield self._box_part(swaps, clearest, tag, None, notes)

    def example(self, batch: Any, caption: str, part: Candidate | None = None) -> Example:
        images = images_in(self.values(batch))
        if images is None:
            images = self.values(batch).flatten(0, -3)[:, None]  # each plane as a gray image
        region = part.argument("region") if part else None
        return Example(caption, thumbnail(images[0], region))

    def _whole_image_parts(
        self, pool: Any, small: Tensor, notes: list[str]
    ) -> Iterator[Candidate]:
        """Yield colour, exposure, fine texture and the background, as far as these images have them."""
        images = self.values(pool)[:_INSPECTED]
        contrasts, brightnesses = self._computed(_exposure, pool)[:_INSPECTED].T
        exposure = {
            "brightness": round(float(brightnesses.mean()), 3),
            "contrast": round(float(contrasts.mean()), 3) or 1.0,
        }
        has_colour = (
            images.ndim == 4 and images.shape[1] == 3 and not _are_gray(small[:_INSPECTED])
        )

        def part(
            name: str, config: Any, usual: float, summarise: Any, preference: float = 1
        ) -> Candidate:
            summary = partial(self._computed, summarise)
            return Candidate(name, config, usual, preference, share=1, summary=summary)

        if has_colour:
            config = focus_config("FixedExposure", **exposure, per_channel=True)
            yield part("colour and exposure together", config, 0.25, _by_channel, preference=0.8)
        yield part("exposure", focus_config("FixedExposure", **exposure), 0.2, _exposure)
        if has_colour:
            yield part("colour", focus_config("Grayscale"), 0.25, _tints)
        else:
            notes.append("The images are not in RGB colour, so colour was not tried.")

        if min(images.shape[-2:]) >= _SMALLEST_TEXTURED:
            yield part("fine texture", focus_config("Blur", sigma=1.0), 0.2, _grain)
        else:
            notes.append(
                f"The images are under {_SMALLEST_TEXTURED} pixels a side, so fine texture was "
                "not tried."
            )

        mask_key = self._mask_key(pool)
        if mask_key is not None:
            config = focus_config("Foreground", mask_key=mask_key)
            yield Candidate("the background", config, 0.25, preference=1.5, share=1)
        else:
            notes.append(
                "The batches have no masks, so the background was tried only as boxes and as the "
                "border."
            )

    def _box_part(
        self, swaps: Swaps, search: BoxSearch, box: Box, label: int | None, notes: list[str]
    ) -> Candidate:
        """Return a box as a part. With a ``label``, only that class has it."""
        share = search.share(box)
        name = box.name(*search.size)
        part = Candidate(name, search.config([box]), usual_pull(share), 1.4, share=share)
        if label is not None:
            part.usual_pull += 0.25
            part.preference = 0.3
            part.donors = swaps.predicted == label
        if share <= SMALL_SHARE:
            part.summary = partial(self._computed, partial(_inside, box))

        part.among = search.among
        if search.among is not None and (mark := Mark(swaps, search, box, label)).is_moved():
            places = mark.places()
            part.training_config = search.config(places)
            covered = " and ".join(place.name(*search.size) for place in places)
            notes.append(
                f"In the training images, crops or flips seem to move {name}. It was measured on "
                f"validation images, and its focus covers {covered}."
            )
        return part

    def _mask_key(self, pool: Any) -> Key | None:
        """Return the key of the batch's field that holds a mask for each image, if there is one."""
        size = self.values(pool).shape[-2:]
        for key in fields.keys_of(pool):
            if self.layout.has_extra(pool, key) and _are_masks(fields.get(pool, key), size):
                return key
        return None

    def _computed(self, function: Callable[[Tensor], Tensor], batch: Any) -> Tensor:
        """Apply a function to a few images at a time, as floats of the shape (N, C, H, W), and join the results."""
        planes = self._planes(batch)
        chunks = planes.split(max(1, _CHUNK // planes[0].numel()))
        return torch.cat([function(chunk.float()) for chunk in chunks])

    def _planes(self, batch: Any) -> Tensor:
        """Return the images in the shape (N, C, H, W)."""
        values = self.values(batch)
        return values.reshape(len(values), -1, *values.shape[-2:])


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
        return self.values(batch).movedim(3, 1)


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


def _exposure(planes: Tensor) -> Tensor:
    """Return each image's contrast and brightness."""
    return torch.stack(torch.std_mean(planes.flatten(1), 1), 1)


def _by_channel(planes: Tensor) -> Tensor:
    return torch.cat(torch.std_mean(planes, (2, 3)), 1)


def _tints(planes: Tensor) -> Tensor:
    return _by_channel(planes - planes.mean(1, keepdim=True))


def _grain(planes: Tensor) -> Tensor:
    """Return each image's roughness at three scales, in logarithms, so that a linear fit can take their ratios."""
    gray = planes.mean(1)
    return torch.stack([_roughness(gray, order) for order in (1, 2, 3)], 1).add(1e-9).log()


def _outer_ring(cells: int, planes: Tensor) -> Tensor:
    """Return the outermost pixels of thumbnails with so many pixels a side."""
    thumbnails = F.adaptive_avg_pool2d(_few_channels(planes), cells).cpu()
    is_inside = F.pad(torch.ones(cells - 2, cells - 2), [1] * 4).bool()
    return thumbnails[..., ~is_inside]


def _inside(box: Box, planes: Tensor) -> Tensor:
    cut = planes[..., box.top : box.bottom, box.left : box.right]
    return F.adaptive_avg_pool2d(_few_channels(cut), 4)


def _few_channels(planes: Tensor) -> Tensor:
    """Return colour images as they are, and the mean of the frames or bands of others."""
    return planes if planes.shape[1] <= 3 else planes.mean(1, keepdim=True)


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
