"""Small image folders and label tables."""

from pathlib import Path

import numpy as np
from PIL import Image


def save(path, pixels, mode=None, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.asarray(pixels))
    (image.convert(mode) if mode else image).save(path, **options)


def noise(seed, size=(16, 20)):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)


def class_folders(root, counts):
    """Class k is bright in channel k."""
    for label, (name, count) in enumerate(counts.items()):
        for index in range(count):
            save(
                Path(root, name, f"{index}.png"),
                noise(100 * label + index) // 3 + 160 * np.eye(3, dtype=np.uint8)[label],
            )


def masked_folder(root, count=12):
    """Each image is white inside its mask, and dark outside."""
    rows = ["file,label,age"]
    for index in range(count):
        mask = np.zeros((16, 20), bool)
        mask[2 : 8 + index % 4, 3:9] = True
        save(
            Path(root, "images", f"leaf {index}.png"),
            np.where(mask[..., None], 255, noise(index) // 8).astype(np.uint8),
        )
        save(Path(root, "masks", f"leaf {index}.png"), mask)
        rows.append(f"leaf {index}.png,{['sain', 'flétri'][index % 2]},{index}")
    Path(root, "labels.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")
