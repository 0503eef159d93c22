"""The audit of images, and of anything else with a height and a width, such as spectrograms."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit import regions
from lightning_fax._audit.findings import Example, focus_config
from lightning_fax._audit.inputs import Attribute, Candidate, Inputs
from lightning_fax._audit.regions import Box
from lightning_fax._audit.swaps import Swaps
from lightning_fax._data import fields
from lightning_fax._render.page.pictures import images_in, thumbnail

SMALLEST_SIDE = 8
FINGERPRINT_SIDE = 16
_SMALLEST_TEXTURED = 16  # in a smaller image, the fine texture is the object itself
_USUAL_PULL = {
    "colour": 0.25,
    "exposure": 0.2,
    "fine texture": 0.2,
    "the background": 0.25,
    "one class": 0.25,
}
_EXTREMES = (
    ("darkest", "brightest"),
    ("lowest-contrast", "highest-contrast"),
    ("blurriest", "sharpest"),
    ("least colourful", "most colourful"),
    ("bluest", "reddest"),
    ("tallest", "widest"),
)


class Images(Inputs):
    tried = "boxes and strips, the border, colour, exposure and fine texture"
    copy_distance = 0.35

    @staticmethod
    def fits(values: Any) -> bool:
        return (
            isinstance(values, Tensor)
            and values.ndim >= 3
            and min(values.shape[-2:]) >= SMALLEST_SIDE
        )

    def accepts(self, batch: Any) -> bool:
        return self.fits(self.values(batch))

    def fingerprints(self, batch: Any) -> Tensor:
        return fingerprints_of(self._planes(batch))

    def descriptions(self, batch: Any) -> list[Any]:
        """Return the measures of ``_EXTREMES``. The last is the aspect ratio, which a file may tell better."""
        planes = self._planes(batch)
        gray = planes.mean(1)
        contrast, brightness = torch.std_mean(gray, (1, 2))
        fine = gray.diff(2, 1).abs().mean((1, 2)) + gray.diff(2, 2).abs().mean((1, 2))
        coarse = gray.diff(1, 1).abs().mean((1, 2)) + gray.diff(1, 2).abs().mean((1, 2))
        color = (
            planes - gray[:, None]
            if planes.shape[1] == 3
            else torch.zeros_like(planes[:, :1, :1, :1])
        )
        redness = (color[:, 0] - color[:, -1]).mean((1, 2))
        aspect = torch.full_like(brightness, gray.shape[2] / gray.shape[1])
        measures = [
            brightness,
            contrast,
            fine / coarse.clamp_min(1e-9),
            color.abs().mean((1, 2, 3)),
            redness,
            aspect,
        ]
        return torch.stack(measures, 1).round(decimals=5).tolist()

    def attributes(self, descriptions: list[Any]) -> Iterator[Attribute]:
        for measure, names in zip(torch.tensor(descriptions).T, _EXTREMES, strict=True):
            for values, name in zip((measure, -measure), names, strict=True):
                for level in values.nanquantile(
                    torch.tensor([0.1, 0.25, 0.5]), interpolation="lower"
                ).unique():
                    if (share := float((values <= level).float().mean())) < 1:
                        yield Attribute(f"the {name} {share:.0%} of the images", values <= level)

    def candidates(self, swaps: Swaps, notes: list[str]) -> Iterator[Candidate]:
        images = self.values(swaps.pool)
        height, width = images.shape[-2:]
        if self.key is None:
            yield from self._of_whole_image(swaps.pool, notes)
        else:
            notes.append(
                f"The images in {self.key!r} are one of several inputs, so only their regions were tried."
            )
        for border in {max(1, min(height, width) // share) for share in (16, 8)}:
            share = 1 - regions.central_share(
                Box(border, border, height - border, width - border), height, width
            )
            config, usual = (
                focus_config("Hide", border=border, key=self.key),
                regions.usual_pull(share / 4),
            )
            yield Candidate(
                f"the border ({border} pixel{'s' * (border > 1)} wide)",
                config,
                usual,
                1.1 - 1.2 * share,
            )
        boxes = list(regions.strongest_boxes(swaps, images, self.key))
        yield from (self._of_box(box, height, width) for box in boxes)
        box, label = regions.box_of_one_class(images, swaps.predicted)
        if len(swaps.predicted.unique()) > 2 and regions.central_share(box, height, width) < 0.2:
            of_one = self._of_box(box, height, width)
            of_one.usual_pull, of_one.preference = (
                of_one.usual_pull + _USUAL_PULL["one class"],
                0.3,
            )
            of_one.donors = swaps.predicted == label
            yield of_one

    def example(self, batch: Any, caption: str, part: Candidate | None = None) -> Example:
        values = self.values(batch)[:1]
        shown = images_in(values)
        region = part.config.get("init_args", {}).get("region") if part and part.config else None
        image = values.reshape(-1, *values.shape[-2:])[:1] if shown is None else shown[0]
        return Example(caption, thumbnail(image, region))

    def _of_whole_image(self, pool: Any, notes: list[str]) -> Iterator[Candidate]:
        images = self.values(pool)
        contrast, brightness = (
            round(float(x.mean()), 3) for x in torch.std_mean(images[:256].flatten(1).float(), 1)
        )
        exposure = {"brightness": brightness, "contrast": contrast or 1.0}
        configs = {"exposure": focus_config("FixedExposure", **exposure)}
        if images.ndim == 4 and images.shape[1] == 3 and not _are_gray(images[:256]):
            configs["colour"] = focus_config("Grayscale")
            config = focus_config("FixedExposure", **exposure, per_channel=True)
            yield Candidate(
                "colour and exposure together", config, _USUAL_PULL["colour"], preference=0.8
            )
        else:
            notes.append("The images are not in RGB colour, so colour was not tried.")
        if min(images.shape[-2:]) >= _SMALLEST_TEXTURED:
            configs["fine texture"] = focus_config("Blur", sigma=1.0)
        else:
            notes.append(
                f"The images are under {_SMALLEST_TEXTURED} pixels a side, so fine texture was not tried."
            )
        yield from (Candidate(name, config, _USUAL_PULL[name]) for name, config in configs.items())
        if (key := self._mask_key(pool)) is not None:
            config = focus_config("Foreground", mask_key=key)
            yield Candidate(
                "the background", config, _USUAL_PULL["the background"], preference=1.5
            )
        else:
            notes.append(
                "The batches have no masks, so the background was tried only as boxes and as the border."
            )

    def _of_box(self, box: Box, height: int, width: int) -> Candidate:
        usual = regions.usual_pull(regions.central_share(box, height, width))
        return Candidate(
            box.name(height, width),
            focus_config("Hide", region=box.region, key=self.key),
            usual,
            1.4,
        )

    def _mask_key(self, pool: Any) -> int | str | None:
        """Return the key of a field with one plane an image, whose values are nearly all 0 or its maximum."""
        size = self.values(pool).shape[-2:]
        for key in fields.keys_of(pool):
            masks = fields.get(pool, key)
            if (
                self.layout.has_extra(pool, key)
                and isinstance(masks, Tensor)
                and masks.shape[1:] in (size, (1, *size))
            ):
                some = masks[:256].float()
                if (
                    (some == 0).any()
                    and some.any()
                    and ((some == 0) | (some == some.max())).float().mean() > 0.8
                ):
                    return key
        return None

    def _planes(self, batch: Any) -> Tensor:
        values = self.values(batch)
        return values.reshape(len(values), -1, *values.shape[-2:]).float()


class ChannelsLastImages(Images):
    """The focuses work on the last two dimensions, so these images get every check except the search for parts."""

    tried = ""
    why_no_parts = "The images have their channels last, so no parts were tried. That needs the shape (N, C, H, W)."

    @staticmethod
    def fits(values: Any) -> bool:
        return images_in(values) is not None and Images.fits(values.movedim(3, 1))

    def candidates(self, swaps: Swaps, notes: list[str]) -> Iterator[Candidate]:
        return Inputs.candidates(self, swaps, notes)

    def _planes(self, batch: Any) -> Tensor:
        return self.values(batch).movedim(3, 1).float()


def fingerprints_of(planes: Tensor) -> Tensor:
    """Return tiny gray versions of images (N, C, H, W). Resizing, compression and exposure hardly change them."""
    tiny = F.adaptive_avg_pool2d(planes.mean(1, keepdim=True), FINGERPRINT_SIDE).flatten(1)
    return tiny - tiny.mean(1, keepdim=True)


def _are_gray(images: Tensor) -> bool:
    """Gray images may have been repeated into three channels, each with a normalisation of its own."""
    channels = images.transpose(0, 1).flatten(1)[:, ::7].double()
    return bool((channels.corrcoef().nan_to_num(1) > 1 - 1e-5).all())
