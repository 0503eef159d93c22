"""Features of real data in three splits, some of whose labels are changed on purpose.

The rows are always the same. The seed draws the changes, and trains the weak model.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as transforms

from benchmarks import _real_features
from benchmarks._real_features import _image_features, _kept
from benchmarks._shortcuts import _photos

SIZES = {"train": 1800, "validation": 600, "test": 600}
ROWS = sum(SIZES.values())
SPLITS = torch.arange(3).repeat_interleave(torch.tensor([*SIZES.values()]))
IS_TEST = SPLITS == 2


@_kept
def label_photos(args: argparse.Namespace) -> dict[str, Any]:
    """CIFAR-10. When shifted, the test images are as another camera takes them: softer, paler and warmer."""

    def features_of(images: Tensor) -> Tensor:
        return _image_features(F.interpolate(x, 96, mode="bilinear") for x in images.split(32))

    images, labels = (values[:ROWS] for values in _photos(args.data))
    features = features_of(images)
    other_camera = transforms.gaussian_blur(images[IS_TEST], [3, 3], [0.6, 0.6]) * 0.7
    other_camera += torch.tensor([0.3, 0.2, 0.05])[:, None, None]
    shifted = torch.cat([features[~IS_TEST], features_of(other_camera)])
    return {"plain": (features, labels), "shifted": (shifted, labels)}


@_kept
def label_lesions(args: argparse.Namespace) -> dict[str, Any]:
    """HAM10000, with one image of a lesion.

    When shifted, the test split's nevi were biopsied, and those of the other splits were only followed up.
    """
    table, image = _real_features.ham10000_files(args)
    table = table.drop_duplicates("lesion_id").sample(ROWS + 600, random_state=0)
    batches = (
        torch.stack(
            [transforms.resize(image(name), [72, 96]) for name in table.image_id[at : at + 32]]
        )
        for at in range(0, len(table), 32)
    )
    features = _image_features(batches)
    labels = torch.tensor(pd.factorize(table.dx, sort=True)[0])

    is_nevus = torch.tensor((table.dx == "nv").to_numpy())
    is_followed = torch.tensor((table.dx_type == "follow_up").to_numpy())
    others = (~is_nevus).nonzero()[:, 0]
    biopsied = (is_nevus & ~is_followed).nonzero()[:400, 0]
    test = torch.cat([biopsied, others[: SIZES["test"] - len(biopsied)]])
    is_left = (is_followed | ~is_nevus).index_fill(0, test, False)
    rows = torch.cat([is_left.nonzero()[-(ROWS - len(test)) :, 0], test])
    return {"plain": (features[:ROWS], labels[:ROWS]), "shifted": (features[rows], labels[rows])}


@_kept
def label_questions(args: argparse.Namespace) -> dict[str, Any]:
    """Banking77's intents 25 to 49. When shifted, the test questions lack the second half of their words."""
    table = pd.read_csv(Path(args.data, "banking77", "train.csv"))
    table["label"] = pd.factorize(table.category, sort=True)[0] - 25
    table = table[table.label.between(0, 24)].sample(ROWS, random_state=0)
    texts = table.text.tolist()
    words = [text.split() for text in texts[-SIZES["test"] :]]
    halves = [" ".join(text[: (len(text) + 1) // 2]) for text in words]
    features, of_halves = _real_features.text_features([*texts, *halves]).split(ROWS)
    labels = torch.tensor(table.label.to_numpy())
    shifted = torch.cat([features[~IS_TEST], of_halves])
    return {"plain": (features, labels), "shifted": (shifted, labels)}
