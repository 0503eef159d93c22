"""Real data in three splits, some of whose labels are changed on purpose, and the features that a model gives it.

The rows are always the same. The seed draws the changes, and trains the networks that are not pretrained.
"""

import argparse
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.datasets import MNIST
from torchvision.transforms.v2 import functional as transforms

from benchmarks import _real_features
from benchmarks._audit_tasks import census, numbered_words, padded, table_network
from benchmarks._real_features import _image_features, _kept
from benchmarks._shortcuts import TextNet, _photos
from lightning_fax.recipes import SmallConvNet

SIZES = {"train": 1800, "validation": 600, "test": 600}
ROWS = sum(SIZES.values())
SPLITS = torch.arange(3).repeat_interleave(torch.tensor([*SIZES.values()]))
IS_TEST = SPLITS == 2
SLIPS = 0.05  # of all labels
CONFUSED = 0.2  # of one class's labels


@_kept
def label_photos(args: argparse.Namespace) -> dict[str, Any]:
    """CIFAR-10. When shifted, the test images are as another camera takes them: softer, paler and warmer."""

    def features_of(images: Tensor) -> Tensor:
        return _image_features(F.interpolate(x, 96, mode="bilinear") for x in images.split(32))

    images, labels = (values[:ROWS].clone() for values in _photos(args.data))
    features = features_of(images)
    other_camera = transforms.gaussian_blur(images[IS_TEST], [3, 3], [0.6, 0.6]) * 0.7
    other_camera += torch.tensor([0.3, 0.2, 0.05])[:, None, None]
    shifted = torch.cat([features[~IS_TEST], features_of(other_camera)])
    return {"plain": (features, labels), "shifted": (shifted, labels), "raw": (images, labels)}


@_kept
def label_lesions(args: argparse.Namespace) -> dict[str, Any]:
    """HAM10000, with one image of a lesion.

    When shifted, the test split's nevi were biopsied, and those of the other splits were only followed up.
    """
    table, image = _real_features.ham10000_files(args)
    table = table.drop_duplicates("lesion_id").sample(ROWS + 600, random_state=0)
    images = torch.stack([transforms.resize(image(name), [72, 96]) for name in table.image_id])
    features = _image_features(images.split(32))
    labels = torch.tensor(pd.factorize(table.dx, sort=True)[0])

    is_nevus = torch.tensor((table.dx == "nv").to_numpy())
    is_followed = torch.tensor((table.dx_type == "follow_up").to_numpy())
    others = (~is_nevus).nonzero()[:, 0]
    biopsied = (is_nevus & ~is_followed).nonzero()[:400, 0]
    test = torch.cat([biopsied, others[: SIZES["test"] - len(biopsied)]])
    is_left = (is_followed | ~is_nevus).index_fill(0, test, False)
    rows = torch.cat([is_left.nonzero()[-(ROWS - len(test)) :, 0], test])
    return {
        "plain": (features[:ROWS], labels[:ROWS]),
        "shifted": (features[rows], labels[rows]),
        "raw": (F.avg_pool2d(images[:ROWS], 3), labels[:ROWS]),
    }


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
    ids, _ = numbered_words([re.findall(r"\w+", text.lower()) for text in texts], [])
    return {
        "plain": (features, labels),
        "shifted": (shifted, labels),
        "raw": (padded(ids, 16), labels),
    }


@_kept
def label_digits(args: argparse.Namespace) -> dict[str, Any]:
    """MNIST. When shifted, the test digits are turned by 30 degrees."""
    mnist = MNIST(args.data, train=False, download=True)
    images = mnist.data[-ROWS:, None] / 255
    labels = mnist.targets[-ROWS:].clone()
    order = torch.randperm(ROWS, generator=torch.Generator().manual_seed(0))
    images, labels = images[order], labels[order]
    shifted = torch.cat([images[~IS_TEST], transforms.rotate(images[IS_TEST], 30)])
    return {"plain": (images, labels), "shifted": (shifted, labels), "raw": (images, labels)}


@_kept
def label_incomes(args: argparse.Namespace) -> dict[str, Any]:
    """Adult. When shifted, the test split has only the self-employed, and the other splits have none."""
    table, labels, names = census(args.data)
    is_own_boss = table[:, ["Self-emp" in name for name in names]].any(1)
    others = (~is_own_boss).nonzero()[: ROWS - SIZES["test"], 0]
    rows = torch.cat([others, is_own_boss.nonzero()[: SIZES["test"], 0]])
    plain = table[:ROWS].clone(), labels[:ROWS].clone()
    return {"plain": plain, "shifted": (table[rows], labels[rows]), "raw": plain}


class Source(NamedTuple):
    """A data set. Its "plain" and "shifted" forms are pretrained features, or else the inputs of ``network``."""

    load: Callable[[argparse.Namespace], dict[str, Any]]
    network: Callable[[], nn.Module]
    is_pretrained: bool = True


_SMALL = partial(SmallConvNet, width=12, stride=2)
SOURCES = {
    "CIFAR-10": Source(label_photos, _SMALL),
    "HAM10000": Source(label_lesions, partial(_SMALL, num_classes=7)),
    "Banking77": Source(label_questions, partial(TextNet, 2000, 25)),
    "MNIST": Source(label_digits, partial(_SMALL, channels=1), is_pretrained=False),
    "Adult": Source(label_incomes, partial(table_network, 104), is_pretrained=False),
}
CASES = ("Random slips", "One pair confused", "Weak model", "Shifted split")


def changed_rows(
    args: argparse.Namespace, seed: int, name: str, case: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's features, its given label and its published one."""
    source = SOURCES[name]
    form = {"Weak model": "raw", "Shifted split": "shifted"}.get(case, "plain")
    inputs, true = source.load(args)[form]
    torch.manual_seed(seed)
    classes = int(true.max()) + 1
    if case == "One pair confused":
        own, other = torch.multinomial(true.bincount().float(), 2).tolist()
        given = true.masked_fill((true == own) & (torch.rand(ROWS) < CONFUSED), other)
    else:
        has_slipped = torch.randperm(ROWS) < SLIPS * ROWS
        given = (true + has_slipped * torch.randint(1, classes, true.shape)) % classes
    if source.is_pretrained and form != "raw":
        return inputs, given, true
    epochs = 1 if form == "raw" and not source.is_pretrained else 5
    return _trained_features(source.network(), inputs, given, epochs), given, true


def _trained_features(network: nn.Module, inputs: Tensor, labels: Tensor, epochs: int) -> Tensor:
    """Train on the training split, wrong labels included, and return what the last layer gets for every row."""
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(epochs):
        for rows in torch.randperm(SIZES["train"]).split(100):
            optimizer.zero_grad()
            F.cross_entropy(network(inputs[rows]), labels[rows]).backward()
            optimizer.step()
    features = []
    *_, head = network.modules()
    head.register_forward_pre_hook(lambda _, given: features.append(given[0]))
    with torch.no_grad():
        for batch in inputs.split(250):
            network.eval()(batch)
    return torch.cat(features)
