"""Real data sets as fixed features, computed once and kept in the work folder.

The data folder holds `ham10000.zip` (or a folder `ham10000`), `banking77/`, `adult.csv.gz` and CIFAR-10.
"""

import argparse
import zipfile
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as transforms
from tqdm import tqdm

from benchmarks._cifar_features import SETTINGS as CIFAR
from benchmarks._cifar_features import long_tailed_cifar
from benchmarks._runs import arguments
from lightning_fax.recipes import ImageNetwork

IMAGE_NETWORK, TEXT_NETWORK = CIFAR["backbone"], "sentence-transformers/all-MiniLM-L6-v2"
HAM_SIZE = (200, 150)
ANIMALS = {"bird": 2, "cat": 3, "deer": 4, "dog": 5}


def _kept(
    compute: Callable[[argparse.Namespace], dict[str, Any]],
) -> Callable[[argparse.Namespace], dict[str, Any]]:
    @wraps(compute)
    def load(args: argparse.Namespace) -> dict[str, Any]:
        path = args.work / f"{compute.__name__}-features.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(compute(args), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return torch.load(path)

    return load


def _coded(column: pd.Series) -> tuple[Tensor, list[str]]:
    codes, names = pd.factorize(column, sort=True)
    return torch.tensor(codes), names.tolist()


@torch.no_grad()
def _image_features(batches: Iterable[Tensor]) -> Tensor:
    network = (
        ImageNetwork(IMAGE_NETWORK, 2, pretrained=True)
        .eval()
        .to(memory_format=torch.channels_last)
    )
    return torch.cat([network.features(images) for images in tqdm(batches, mininterval=30)])


def ham10000_files(args: argparse.Namespace) -> tuple[pd.DataFrame, Callable[[str], Tensor]]:
    """Return the published table, and a function from an `image_id` to that image in [0, 1]."""
    folder = Path(args.data, "ham10000")
    root = folder if folder.is_dir() else zipfile.Path(folder.with_suffix(".zip"))

    def image(name: str) -> Tensor:
        with (root / "images" / f"{name}.jpg").open("rb") as file:
            return transforms.pil_to_tensor(Image.open(file).convert("RGB").resize(HAM_SIZE)) / 255

    with (root / "HAM10000_metadata.csv").open("rb") as file:
        return pd.read_csv(file), image


@_kept
def ham10000(args: argparse.Namespace) -> dict[str, Any]:
    table, image = ham10000_files(args)
    names = table.image_id.tolist()
    batches = (
        torch.stack([image(name) for name in names[at : at + 16]])
        for at in range(0, len(names), 16)
    )
    (labels, classes), (groups, group_names) = _coded(table.dx), _coded(table.sex)
    found = {"features": _image_features(batches), "labels": labels, "classes": classes}
    return {
        **found,
        "groups": groups,
        "group_names": group_names,
        "lesions": _coded(table.lesion_id)[0],
    }


@torch.no_grad()
def text_features(texts: list[str]) -> Tensor:
    """Return the mean of each text's token vectors."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TEXT_NETWORK)
    encoder = AutoModel.from_pretrained(TEXT_NETWORK).eval()
    features = torch.empty(len(texts), encoder.config.hidden_size)
    for rows in tqdm(torch.tensor([*map(len, texts)]).argsort().split(64), mininterval=30):
        tokens = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        mask = tokens["attention_mask"][..., None]
        features[rows] = (encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)
    return features


@_kept
def banking77(args: argparse.Namespace) -> dict[str, Any]:
    train, test = (
        pd.read_csv(Path(args.data, "banking77", f"{name}.csv")) for name in ("train", "test")
    )
    table = pd.concat([train, test], ignore_index=True)
    features = text_features(table.text.tolist())
    labels, classes = _coded(table.category)
    return {
        "features": features,
        "labels": labels,
        "classes": classes,
        "test": torch.arange(len(table)) >= len(train),
    }


@_kept
def adult(args: argparse.Namespace) -> dict[str, Any]:
    """Standardised numbers and one-hot categories. Sex is the group, and no input."""
    table = pd.read_csv(Path(args.data, "adult.csv.gz"))
    (labels, classes), (groups, group_names) = (
        _coded(table.pop("salary")),
        _coded(table.pop("sex")),
    )
    numbers = table.select_dtypes("number").columns
    table[numbers] = (table[numbers] - table[numbers].mean()) / table[numbers].std()
    table = pd.get_dummies(table)
    found = {
        "features": torch.tensor(table.to_numpy("float32")),
        "labels": labels,
        "classes": classes,
    }
    return {
        **found,
        "groups": groups,
        "group_names": group_names,
        "columns": table.columns.tolist(),
    }


@_kept
def second_site(args: argparse.Namespace) -> dict[str, Any]:
    """CIFAR-10's four ANIMALS as another site's camera would take them: softer, paler and warmer."""
    data, found = long_tailed_cifar(args), {}
    for name, split in {
        "train": data.train_set,
        "validation": data.val_set,
        "test": data.test_set,
    }.items():
        images = split.images[torch.isin(split.targets, torch.tensor([*ANIMALS.values()]))] / 255
        images = (
            transforms.gaussian_blur(images, [3, 3], [0.6, 0.6]) * 0.7
            + torch.tensor([0.3, 0.2, 0.05])[:, None, None]
        )
        found[name] = _image_features(
            F.interpolate(x, CIFAR["image_size"], mode="bilinear") for x in images.split(32)
        )
    return found


if __name__ == "__main__":
    options = arguments(__doc__)
    for features in (adult, banking77, ham10000, second_site):
        if options.only in features.__name__:
            features(options)
