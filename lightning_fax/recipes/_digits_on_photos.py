"""A public stand-in for the FaX paper's private plant and typing data."""

import csv
import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError, count
from lightning_fax.recipes._digits import load_digits
from lightning_fax.recipes._long_tail import split_by_class
from lightning_fax.recipes._masked_images import MaskedImages

_SIZE = 32
_SCENE = 80
_AGES = 62
_SCENES = {  # ten corners (top, left) of regions that differ in colour and texture
    "china.jpg": [(0, 500), (120, 130), (340, 480), (230, 440), (330, 60)],
    "flower.jpg": [(180, 280), (0, 0), (110, 230), (330, 500), (20, 480)],
}


class DigitsOnPhotos(MaskedImages):
    """A stand-in, not the paper's data: white digits on photographs that give away the class in training.

    Each class's training backgrounds come from one region of scikit-learn's two sample photographs (CC BY 2.0, by
    the Flickr users danielbuechele and vultilion). Held-out digits get a random region. The table's `age` column is
    random, and only exercises the covariate.

    Args:
        root: Where the files are written, unless its `labels.csv` exists.
        paste: Paste training digits on random regions, as the typing recipe does.
        per_class: Training images of each class. Validation gets an eighth as many, and testing 5 in 11.
        image_size: As in ``MaskedImages``.
        resize: The same. The images are square, so a crop only zooms in on training images.
        options: The other arguments of ``MaskedImages``.

    Raises:
        ValueError: If `per_class` is below 8.

    Examples:
        >>> import tempfile
        >>> data = DigitsOnPhotos(tempfile.mkdtemp(), per_class=8)
        >>> data.prepare_data()
        >>> data.setup("fit")
        >>> len(data.train_dataloader().dataset)
        80
    """

    def __init__(
        self,
        root: str = "data/digits-on-photos",
        *,
        paste: bool = False,
        per_class: int = 110,
        image_size: int = _SIZE,
        resize: str = "crop",
        **options: Any,
    ) -> None:
        backgrounds = str(Path(root, "backgrounds")) if paste else None
        super().__init__(
            root,
            backgrounds=backgrounds,
            image_size=image_size,
            resize=resize,
            flip=False,
            **options,
        )
        self.per_class = count("per_class", per_class, low=8)

    def prepare_data(self) -> None:
        root = Path(self.root).expanduser()
        if (root / "labels.csv").exists():
            return
        generator = draws.generator("digits on photos")
        scenes = _scenes()
        digits, labels = load_digits()
        pictures = {root / "backgrounds" / f"{k}.png": scene for k, scene in enumerate(scenes)}
        sizes = {
            "train": self.per_class,
            "val": self.per_class // 8,
            "test": self.per_class * 5 // 11,
        }
        rows = [["file", "label", "split", "age"]]
        parts = split_by_class(labels, [[size] * 10 for size in sizes.values()], seed=0)
        for split, indices in zip(sizes, parts, strict=True):
            for index in indices.tolist():
                label = int(labels[index])
                scene = (
                    label if split == "train" else int(torch.randint(10, (), generator=generator))
                )
                top, left = torch.randint(_SCENE - _SIZE, (2,), generator=generator).tolist()
                age = int(torch.randint(_AGES, (), generator=generator))
                background = F.crop(scenes[scene], top, left, _SIZE, _SIZE)
                mask = F.pad(F.resize(digits[index, None], [_SIZE - 8]), [4]) > 0.45
                name = f"{index:04}.png"
                pictures[root / "images" / name] = background.masked_fill(mask, 1)
                pictures[root / "masks" / name] = mask.float()
                rows.append([name, str(label), split, str(age)])
        _save(pictures)
        with (root / "labels.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)


def _scenes() -> list[Tensor]:
    """Return the ten regions, dimmed so that a white digit stands out on each."""
    from sklearn.datasets import load_sample_image

    photos = {
        name: torch.tensor(load_sample_image(name)).permute(2, 0, 1) * (0.7 / 255)
        for name in _SCENES
    }
    return [
        F.crop(photos[name], *corner, _SCENE, _SCENE)
        for name, corners in _SCENES.items()
        for corner in corners
    ]


def _save(pictures: dict[Path, Tensor]) -> None:
    """Write the pictures, unless one would replace another file. An interrupted run may have left some of them."""
    contents = {}
    for path, picture in pictures.items():
        buffer = io.BytesIO()
        F.to_pil_image(picture).save(buffer, "png")
        contents[path] = buffer.getvalue()
        if path.exists() and path.read_bytes() not in (contents[path], b""):
            raise UsageError(f"{path} exists and would be lost. Give `root` a new folder.")
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
