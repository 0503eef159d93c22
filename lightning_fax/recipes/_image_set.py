"""The data set behind every DataModule for the user's own images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from lightning_fax.recipes._image_files import read_image, read_mask, to_square


@dataclass(frozen=True)
class Entry:
    """One image. ``name`` is its path in its folder, by which checkpoints remember its split."""

    name: str
    image: Path
    mask: Path | None
    label: str
    split: str
    covariate: int | None = None
    group: str | None = None
    unit: str | None = None  # images of one unit share a split
    # With several labels, this stands in place of `label`.
    flags: Mapping[str, int] | None = field(default=None, compare=False)


@dataclass(eq=False, repr=False)
class ImageSet(Dataset):
    """Samples are (image, label), then the one-hot covariate and the mask if there are any.

    Where ``masks`` is on and an entry has none, its mask has no planes, so that the fields keep their places. With
    several labels an image, ``targets`` is a table of 0, 1, and -1 where a label is unknown.
    """

    entries: list[Entry]
    targets: Any
    classes: list[str]
    size: int
    augment: bool
    flip: bool
    photos: Sequence[Path] = ()
    covariate_size: int = 0
    masks: bool = False
    resize: str = "crop"

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @property
    def files(self) -> list[str]:
        return [str(entry.image) for entry in self.entries]

    @property
    def groups(self) -> list[str] | None:
        return [entry.group for entry in self.entries if entry.group is not None] or None

    @property
    def keep_together(self) -> list[str] | None:
        return [entry.unit for entry in self.entries if entry.unit is not None] or None

    @property
    def strata(self) -> list[int]:
        """The class by which each image is split.

        With several labels, that is the image's rarest label. Images with no label form a class of their own.
        """
        if not isinstance(self.targets, torch.Tensor):
            return self.targets
        given = self.targets == 1
        sizes, rarest = given.sum(0).where(given, len(given) + 1).min(1)
        return rarest.where(sizes <= len(given), given.shape[1]).tolist()

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        entry = self.entries[index]
        planes = read_image(entry.image)
        if entry.mask is not None and (self.masks or self.photos):
            planes = torch.cat([planes, read_mask(entry.mask).to(torch.uint8) * 255])
        planes = to_square(planes, self.size, self.resize, augment=self.augment, flip=self.flip)
        image, mask = planes[:3], planes[3:] > 0.5
        if self.photos:
            photo = read_image(self.photos[int(torch.randint(len(self.photos), ()))])
            image = image.where(mask, to_square(photo, self.size, augment=True, flip=True))
        sample = [image, self.targets[index]]
        if entry.covariate is not None:
            sample.append((torch.arange(self.covariate_size) == entry.covariate).float())
        if self.masks:
            sample.append(mask)
        return tuple(sample)
