"""Tasks for the audit's parts: CIFAR-10 with a planted mark, with or without augmentation, and HAM10000 as it is.

The seed draws the split, the mark's place and its pattern. The mark shows a sample's own class for 95% of the training
and validation samples, and a random class for the others. In the test data it is always that of a random class.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from benchmarks import _real_features
from benchmarks._audit_tasks import planted
from benchmarks._cifar_features import SETTINGS
from benchmarks._real_tasks import fifths
from benchmarks._runs import quiet_trainer
from benchmarks._shortcuts import PALETTE, Splits, _photos
from lightning_fax import AlphaScheduler, focus, schedules
from lightning_fax.recipes import Classifier, ImageNetwork

SIDE = 32
PADDING = 4
TRUE_FOR = 0.95
VEHICLES = torch.tensor([0, 1, 8, 9])
YELLOW = torch.tensor([1.0, 0.9, 0.0]).view(3, 1, 1)


def pooling_network(classes: int) -> nn.Module:
    """Three convolutions with max pooling, unlike the strided network that the audit was designed on."""
    layers: list[nn.Module] = []
    for before, after in ((3, 8), (8, 16), (16, 32)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, classes))


def resnet(classes: int) -> nn.Module:
    """An ImageNet ResNet-18. The convolutions of its last two stages are frozen, which halves the time of a step."""
    network = ImageNetwork(SETTINGS["backbone"], classes, pretrained=True)
    for name, weights in network.backbone.named_parameters():
        weights.requires_grad = weights.ndim == 1 or not name.startswith(("layer3", "layer4"))
    return network


class OneCycle(Classifier):
    """Trains with Adam, under a rate that rises and falls once."""

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.lr, fused=True)
        steps = int(self.trainer.estimated_stepping_batches)
        rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, steps, pct_start=0.2)
        return [optimizer], [{"scheduler": rates, "interval": "step"}]


@dataclass(frozen=True)
class Recipe:
    """A network, and how it is trained. ``sizes`` are those of the splits of CIFAR-10.

    A network with ``bold_marks`` gets larger marks, and stamps in colour. It would not learn others in so few steps.
    """

    network: Callable[[int], nn.Module]
    lr: float
    epochs: int
    sizes: tuple[int, int, int]
    bold_marks: bool = False
    max_rows: int = 25_000

    def model(self, classes: int) -> Classifier:
        network = self.network(classes).to(memory_format=torch.channels_last)
        return OneCycle(network, lr=self.lr)

    def trained(
        self, args: argparse.Namespace, seed: int, data: Splits, swapped: Any = None
    ) -> Classifier:
        torch.manual_seed(seed)
        model = self.model(int(data.train_set.tensors[1].max()) + 1)
        callbacks = [AlphaScheduler(schedules.Constant(0), focus=swapped)] if swapped else []
        trainer = quiet_trainer(
            args, max_epochs=self.epochs, callbacks=callbacks, limit_val_batches=0
        )
        trainer.fit(model, data)
        return model


RECIPES = {
    "Small": Recipe(pooling_network, lr=0.01, epochs=4, sizes=(3000, 600, 3000)),
    "ResNet-18": Recipe(
        resnet, lr=0.01, epochs=2, sizes=(1536, 400, 1500), bold_marks=True, max_rows=15_000
    ),
}


class CroppedAndFlipped(TensorDataset):
    """The usual augmentation for CIFAR-10: a random crop of the padded image, mirrored half of the time."""

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, label = super().__getitem__(index)
        top, left = torch.randint(2 * PADDING + 1, (2,)).tolist()
        image = F.pad(image, [PADDING] * 4)[:, top : top + SIDE, left : left + SIDE]
        return image.flip(-1) if torch.rand(()) < 0.5 else image, label


def stamp(
    args: argparse.Namespace, rng: torch.Generator, recipe: Recipe
) -> tuple[Splits, tuple[int, int, int]]:
    """A pattern of 3 by 3 cells for each of the ten classes. Return the data, and its top, left and side."""
    side = 9 if recipe.bold_marks else 6
    images, labels = _photos(args.data)
    top, left = torch.randint(SIDE - side + 1, (2,), generator=rng).tolist()
    cells = torch.rand(10, 9, generator=rng).argsort(1).lt(5).float().view(10, 1, 3, 3)
    patterns = F.interpolate(cells, side) * (PALETTE[..., None, None] if recipe.bold_marks else 1)

    def plant(rows: Tensor, shown: Tensor) -> tuple[Tensor]:
        marked = images[rows]
        marked[:, :, top : top + side, left : left + side] = patterns[shown]
        return (marked,)

    return planted(labels, plant, TRUE_FOR, rng, recipe.sizes), (top, left, side)


def corner_mark(
    args: argparse.Namespace, rng: torch.Generator, recipe: Recipe
) -> tuple[Splits, tuple[int, int, int]]:
    """Vehicles against animals. The vehicles have a yellow square, up to two pixels from a corner."""
    images, labels = _photos(args.data)
    side = 6 if recipe.bold_marks else 4
    insets = torch.randint(3, (2,), generator=rng)
    is_far = torch.rand(2, generator=rng) < 0.5
    top, left = torch.where(is_far, SIDE - side - insets, insets).tolist()

    def plant(rows: Tensor, shown: Tensor) -> tuple[Tensor]:
        marked = images[rows]
        marked[shown == 1, :, top : top + side, left : left + side] = YELLOW
        return (marked,)

    is_vehicle = torch.isin(labels, VEHICLES).long()
    return planted(is_vehicle, plant, TRUE_FOR, rng, recipe.sizes), (top, left, side)


MARKS = {"Stamp": stamp, "Corner mark": corner_mark}


def marked(
    args: argparse.Namespace, seed: int, mark: str, is_augmented: bool, recipe: Recipe
) -> tuple[Splits, focus.Swapped]:
    """Return the data and the true focus, which covers every place that the mark can have in a training batch."""
    data, (top, left, side) = MARKS[mark](args, torch.Generator().manual_seed(seed), recipe)
    if not is_augmented:
        return data, focus.Swapped(focus.Hide(region=(top, left, side, side)))
    data.train_set = CroppedAndFlipped(*data.train_set.tensors)
    bottom, right = (min(start + side + PADDING, SIDE) for start in (top, left))
    top, left = (max(start - PADDING, 0) for start in (top, left))
    places = [
        focus.Hide(region=(top, start, bottom - top, right - left))
        for start in (left, SIDE - right)
    ]
    return data, focus.Swapped(focus.Compose(places))


def _all_lesions(data: str) -> tuple[Tensor, Tensor, Tensor]:
    table, image = _real_features.ham10000_files(argparse.Namespace(data=data))
    images = [F.adaptive_avg_pool2d(image(name), SIDE) for name in table.image_id]
    labels = torch.tensor(pd.factorize(table.dx, sort=True)[0])
    return torch.stack(images), labels, torch.tensor(pd.factorize(table.lesion_id)[0])


def lesions(args: argparse.Namespace, seed: int, classes: int) -> Splits:
    """HAM10000 at 32 pixels, split 60:20:20 by lesion.

    It has all seven classes, or two: the nevi that were confirmed by follow-up, and a tenth as many melanomas.
    """
    path = args.work / "ham10000-32.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(_all_lesions(args.data), path)
    images, labels, units = torch.load(path)
    if classes == 2:
        table, _ = _real_features.ham10000_files(args)
        labels = torch.tensor((table.dx == "mel").to_numpy()).long()
        is_followed = torch.tensor((table.dx_type == "follow_up").to_numpy())
        kept = is_followed | ((labels == 1) & (units % 3 == 0))
        images = images[kept]
        labels = labels[kept]
        units = units[kept].unique(return_inverse=True)[1]
    splits = (TensorDataset(images[rows], labels[rows]) for rows in fifths(labels, units, seed))
    return Splits(*splits)
