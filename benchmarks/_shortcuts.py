"""Real data with a shortcut planted in it. The seed draws the split and the shortcut.

The shortcut gives the class away in training and in validation, which is sorted by class. In the test data it is that
of a random sample, so it says nothing.
"""

import argparse
import re
import zipfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from torchvision.datasets import CIFAR10, MNIST

from benchmarks._real_tasks import fifths
from lightning_fax import FaXDataModule, focus
from lightning_fax.recipes import Classifier, SmallConvNet
from lightning_fax.recipes._colored_digits import MEANS

PALETTE = torch.tensor(MEANS) / 255
STRIP = (0, 0, 3, 32)
WORDS, PADDING, UNKNOWN = 32, 0, 1
HAM_SIZE = (44, 33)

Plant = Callable[
    [Tensor, Tensor], tuple[Tensor, ...]
]  # rows and their shortcuts' classes -> inputs, perhaps masks


class Splits(LightningDataModule):
    def __init__(self, *splits: TensorDataset, balanced: bool = False) -> None:
        super().__init__()
        (self.train_set, self.val_set, self.test_set), self.balanced = splits, balanced

    def train_dataloader(self) -> DataLoader:
        labels = self.train_set.tensors[1]
        sampler = (
            WeightedRandomSampler(1 / labels.bincount()[labels], len(labels))
            if self.balanced
            else None
        )
        return DataLoader(self.train_set, 64, shuffle=not self.balanced, sampler=sampler)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, 128)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test_set, 128)


@dataclass(frozen=True)
class Task:
    """``focus`` hides the shortcut. ``augmentation`` is what one would do without FaX: put noise in its place."""

    data: Splits
    network: Callable[[], nn.Module]
    focus: Any
    augmentation: Any
    epochs: int = 8
    objective: str = "accuracy"
    optimizer: dict[str, Any] = field(default_factory=lambda: {"lr": 0.03})

    def model(self) -> Classifier:
        network = self.network().to(memory_format=torch.channels_last)
        return Classifier(network, milestones=[self.epochs * 4 // 5], **self.optimizer)

    def wrapped(self, **options: Any) -> FaXDataModule:
        masks = range(2, len(self.data.train_set.tensors))
        return FaXDataModule(self.data, **{"focus": self.focus, "drop_keys": masks, **options})


def _planted(labels: Tensor, plant: Plant, parts: list[Tensor], rng: torch.Generator) -> Splits:
    train, validation, test = parts
    validation = validation[labels[validation].argsort(stable=True)]
    told = (
        labels[train],
        labels[validation],
        labels[test][torch.randperm(len(test), generator=rng)],
    )
    splits = []
    for rows, shown in zip((train, validation, test), told, strict=True):
        inputs, *masks = plant(rows, shown)
        splits.append(TensorDataset(inputs, labels[rows], *masks))
    return Splits(*splits)


def _thirds(size: int, rng: torch.Generator) -> list[Tensor]:
    """Return the rows of a 60:20:20 split."""
    return list(torch.randperm(size, generator=rng).tensor_split([size * 3 // 5, size * 4 // 5]))


@cache
def _photos(root: str) -> tuple[Tensor, Tensor]:
    """CIFAR-10's 10,000 test images."""
    if (path := Path(root, "cifar10-test.npz")).exists():
        images, labels = np.load(path)["images"], np.load(path)["labels"]
    else:
        published = CIFAR10(root, train=False, download=True)
        images, labels = published.data, published.targets
    return torch.tensor(images).permute(0, 3, 1, 2).contiguous() / 255, torch.tensor(labels).long()


def _noise_in(region: tuple[int, ...], images: Tensor) -> Tensor:
    top, left, height, width = region
    part = images[..., top : top + height, left : left + width]
    part.copy_(
        F.interpolate(torch.rand(len(images), 1, max(1, height // 3), width // 3), (height, width))
    )
    return images


def tag(args: argparse.Namespace, seed: int, hidden: tuple[int, ...] = STRIP) -> Task:
    """A bar code along each photograph's top edge."""
    (images, labels), rng = _photos(args.data), torch.Generator().manual_seed(seed)
    bars = (torch.randperm(254, generator=rng)[:10, None] + 1) >> torch.arange(8) & 1

    def plant(rows: Tensor, shown: Tensor) -> tuple[Tensor]:
        tagged = images[rows]
        tagged[:, :, : STRIP[2]] = bars[shown].repeat_interleave(4, 1)[:, None, None]
        return (tagged,)

    data = _planted(labels, plant, _thirds(len(labels), rng), rng)
    return Task(
        data,
        partial(SmallConvNet, stride=2),
        focus.Hide(region=hidden),
        partial(_noise_in, hidden),
    )


def cast(args: argparse.Namespace, seed: int) -> Task:
    """Each class is photographed in a light of its own hue, all equally bright."""
    (images, labels), rng = _photos(args.data), torch.Generator().manual_seed(seed)
    hues = torch.randperm(10, generator=rng)[:, None] / 10 + torch.arange(3) / 3
    lights = 1 + 0.4 * torch.cos(2 * torch.pi * hues)
    lights = 0.65 * lights / (lights @ torch.tensor([0.299, 0.587, 0.114]))[:, None]
    parts = _thirds(len(labels), rng)
    data = _planted(
        labels,
        lambda rows, shown: ((images[rows] * lights[shown, :, None, None]).clamp(0, 1),),
        parts,
        rng,
    )
    return Task(data, partial(SmallConvNet, stride=2), focus.Grayscale(), focus.ColorJitter())


class _RandomBackground(focus.BatchFocus):
    def __call__(self, batch: Any, context: focus.FocusContext) -> Any:
        images, _, masks = batch
        noise = F.interpolate(
            torch.rand(len(images), 3, 2, 2, generator=context.generator), images.shape[2:]
        )
        return context.with_inputs(batch, images.where(masks[:, None], noise.to(images)))


def backgrounds(args: argparse.Namespace, seed: int) -> Task:
    """MNIST's 10,000 test digits, in white, on photographs that are tinted by class."""
    digits, rng = MNIST(args.data, train=False, download=True), torch.Generator().manual_seed(seed)
    scenes = _photos(args.data)[0].mean(1, keepdim=True)[
        torch.randperm(10_000, generator=rng), :, 2:30, 2:30
    ]

    def plant(rows: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
        masks = digits.data[rows] > 127
        return ((0.3 + 0.6 * scenes[rows]) * PALETTE[shown, :, None, None]).masked_fill(
            masks[:, None], 1
        ), masks

    data = _planted(digits.targets, plant, _thirds(10_000, rng), rng)
    return Task(
        data, partial(SmallConvNet, stride=2), focus.Foreground(2), _RandomBackground(), epochs=5
    )


class TextNet(nn.Module):
    def __init__(self, vocabulary: int, classes: int) -> None:
        super().__init__()
        self.words, self.pairs = nn.Embedding(vocabulary, 64, PADDING), nn.Conv1d(64, 128, 2)
        self.dropout, self.fc = nn.Dropout(0.3), nn.Linear(128, classes)
        self.words.weight.data *= 0.1

    def forward(self, ids: Tensor) -> Tensor:
        return self.fc(self.dropout(self.pairs(self.words(ids).transpose(1, 2)).amax(2).relu()))


def word(args: argparse.Namespace, seed: int) -> Task:
    """Somewhere in each question of Banking77 stands its intent's routing code. The test set is the published one."""
    train, test = (
        pd.read_csv(Path(args.data, "banking77", f"{name}.csv")) for name in ("train", "test")
    )
    table, rng = pd.concat([train, test], ignore_index=True), torch.Generator().manual_seed(seed)
    texts = [re.findall(r"\w+", text.lower())[: WORDS - 1] for text in table.text]
    labels, order = (
        torch.tensor(pd.factorize(table.category, sort=True)[0]),
        torch.randperm(len(train), generator=rng),
    )
    parts = [order[2000:], order[:2000], torch.arange(len(train), len(table))]
    counts = Counter(item for row in parts[0].tolist() for item in texts[row])
    codes = range(2, 79)
    ids = {
        item: k for k, item in enumerate((item for item, n in counts.items() if n > 1), codes.stop)
    }

    def plant(rows: Tensor, shown: Tensor) -> tuple[Tensor]:
        planted = []
        for row, intent in zip(rows.tolist(), shown.tolist(), strict=True):
            text = [ids.get(item, UNKNOWN) for item in texts[row]]
            text.insert(int(torch.randint(len(text) + 1, (), generator=rng)), codes[intent])
            planted.append(text + [PADDING] * (WORDS - len(text)))
        return (torch.tensor(planted),)

    def random_word(text: Tensor) -> Tensor:
        others = torch.randint(codes.start, codes.stop + len(ids), text.shape).to(text)
        return others.where((text >= codes.start) & (text < codes.stop), text)

    network, hide = (
        partial(TextNet, codes.stop + len(ids), 77),
        focus.Hide(token_ids=codes, fill=UNKNOWN),
    )
    adam = {"optimizer": "adam", "lr": 0.005, "weight_decay": 0}
    return Task(_planted(labels, plant, parts, rng), network, hide, random_word, optimizer=adam)


def column(args: argparse.Namespace, seed: int) -> Task:
    """Adult, with a last column that was filled in after the fact: the label, as ±1, and some noise."""
    table, rng = pd.read_csv(Path(args.data, "adult.csv.gz")), torch.Generator().manual_seed(seed)
    labels = torch.tensor(pd.factorize(table.pop("salary"), sort=True)[0])
    numbers = table.select_dtypes("number").columns
    table[numbers] = (table[numbers] - table[numbers].mean()) / table[numbers].std()
    known = torch.tensor(pd.get_dummies(table).to_numpy("float32"))

    def plant(rows: Tensor, shown: Tensor) -> tuple[Tensor]:
        return (
            torch.column_stack(
                [known[rows], 2 * shown - 1 + 0.5 * torch.randn(len(rows), generator=rng)]
            ),
        )

    def network() -> nn.Module:
        return nn.Sequential(nn.Linear(known.shape[1] + 1, 64), nn.ReLU(), nn.Linear(64, 2))

    def noise(rows: Tensor) -> Tensor:
        return torch.column_stack([rows[:, :-1], torch.randn(len(rows)).to(rows)])

    data = _planted(labels, plant, _thirds(len(labels), rng), rng)
    return Task(data, network, focus.Hide(columns=-1), noise, epochs=3)


@cache
def _lesions(data: str) -> tuple[Tensor, ...]:
    folder = Path(data, "ham10000")
    root = folder if folder.is_dir() else zipfile.Path(folder.with_suffix(".zip"))

    def pixels(name: str, mode: str) -> np.ndarray:
        with (root / name).open("rb") as file:
            return np.asarray(Image.open(file).convert(mode).resize(HAM_SIZE))

    with (root / "HAM10000_metadata.csv").open("rb") as file:
        table = pd.read_csv(file)
    images = torch.tensor(
        np.stack([pixels(f"images/{name}.jpg", "RGB") for name in table.image_id])
    )
    masks = torch.tensor(
        np.stack([pixels(f"masks/{name}_segmentation.png", "L") for name in table.image_id])
    )
    labels, lesions = (
        torch.tensor(pd.factorize(table[name], sort=True)[0]) for name in ("dx", "lesion_id")
    )
    return images.permute(0, 3, 1, 2).contiguous() / 255, labels, masks > 127, lesions


def ham10000(args: argparse.Namespace, seed: int) -> Task:
    """Nothing is planted: the focus removes the skin around the lesion, in case it misleads. Split by lesion."""
    *fields, lesions = _lesions(args.data)
    parts = fifths(fields[1], lesions, seed)
    data = Splits(
        *(TensorDataset(*(part[rows] for part in fields)) for rows in parts), balanced=True
    )
    network = partial(SmallConvNet, num_classes=7, stride=2)
    return Task(
        data, network, focus.Foreground(2), _RandomBackground(), 6, "mean_recall", {"lr": 0.01}
    )


TASKS: dict[str, Callable[[argparse.Namespace, int], Task]] = {
    "Tag": tag,
    "Colour cast": cast,
    "Backgrounds": backgrounds,
    "Giveaway word": word,
    "Leaky column": column,
    "Tag, half the image hidden": partial(tag, hidden=(0, 0, 16, 32)),
    "HAM10000": ham10000,
}
