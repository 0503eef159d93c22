"""What each method adds to a training step, and SelMix to a validation pass, through a real Trainer."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18, resnet50

from benchmarks._runs import cell, quiet_trainer
from benchmarks.speed._timing import Stopwatch, compared
from lightning_fax import (
    AlphaScheduler,
    FaXDataModule,
    SelMixDataModule,
    SelMixFineTune,
    focus,
    schedules,
)
from lightning_fax.recipes import Classifier, KimNet

SETTINGS = {"rows": 64, "steps": 7, "turns": 41, "classes": 100, "validation": 1000, "alpha": 0.01}
ROWS, STEPS, CLASSES = SETTINGS["rows"], SETTINGS["steps"], SETTINGS["classes"]
NETWORKS: dict[str, tuple[Callable[..., nn.Module], int]] = {
    "Kim's network": (KimNet, 28),
    "ResNet-18": (resnet18, 32),
    "ResNet-50": (resnet50, 224),
}
SMALL_NETWORKS = ("Kim's network", "ResNet-18")
FOCUSES = {
    "Grayscale": focus.Grayscale(),
    "RandomColor": focus.RandomColor(),
    "Foreground": focus.Foreground(2),
    "MixUp": focus.MixUp(CLASSES),
    "CutMix": focus.CutMix(CLASSES),
}


def images(size: int, side: int, masks: bool = False) -> DataLoader:
    fields = [torch.rand(size, 3, side, side), torch.arange(size) % CLASSES]
    if masks:  # a few blobs an image, as objects make
        fields.append(
            nn.functional.interpolate(torch.rand(size, 1, 4, 4), side, mode="bilinear")[:, 0] < 0.5
        )
    return DataLoader(TensorDataset(*fields), ROWS)


def fit(
    args: argparse.Namespace, network: nn.Module, callbacks: list[Any], *loaders: Any, **data: Any
) -> Stopwatch:
    watch = Stopwatch()
    trainer = quiet_trainer(
        args, max_epochs=1, callbacks=[*callbacks, watch], num_sanity_val_steps=0
    )
    trainer.fit(Classifier(network, lr=1e-4), *loaders, **data)
    return watch


def fax(args: argparse.Namespace, name: str, chosen: str) -> dict[str, float]:
    """Alpha is near 0, so that MixUp and CutMix leave next to no batch clean."""
    (make, side), masks = NETWORKS[name], chosen == "Foreground"
    network, plain, loader = (
        make(num_classes=CLASSES),
        images(ROWS * STEPS, side),
        images(ROWS * STEPS, side, masks),
    )

    def ours() -> list[float]:
        data = FaXDataModule.from_loaders(loader, focus=FOCUSES[chosen], drop_keys=[2] * masks)
        return fit(
            args, network, [AlphaScheduler(schedules.Constant(SETTINGS["alpha"]))], datamodule=data
        ).steps

    return compared(ours, lambda: fit(args, network, [], plain).steps, SETTINGS["turns"])


def mirror(args: argparse.Namespace, name: str) -> dict[str, float]:
    """Half as many samples, each shown twice, so that the network gets as many rows."""
    make, side = NETWORKS[name]
    network, plain = make(num_classes=CLASSES), images(ROWS * STEPS, side)
    halves = DataLoader(images(ROWS * STEPS // 2, side).dataset, ROWS // 2)

    def ours() -> list[float]:
        data = FaXDataModule.from_loaders(halves, focus=focus.Grayscale(), strategy="mirror")
        return fit(args, network, [AlphaScheduler(schedules.Constant(0))], datamodule=data).steps

    return compared(ours, lambda: fit(args, network, [], plain).steps, SETTINGS["turns"])


def selmix(
    args: argparse.Namespace, part: str, frozen: bool, name: str = "ResNet-18"
) -> dict[str, float]:
    """The plain step has the same trainable parameters, and fixed BatchNorm statistics too."""
    make, side = NETWORKS[name]
    network = make(num_classes=CLASSES).eval().requires_grad_(not frozen)
    network.fc.requires_grad_()
    loaders = (
        images(ROWS * STEPS, side),
        images(SETTINGS["validation"] if part == "refreshes" else CLASSES, side),
    )

    def ours() -> list[float]:
        data = SelMixDataModule.from_loaders(*loaders, steps_per_epoch=STEPS)
        callback = SelMixFineTune(
            "min_recall", lr=1e-4, freeze_backbone=frozen, verbose=False, offsets=False
        )
        return getattr(fit(args, network, [callback], datamodule=data), part)

    return compared(
        ours, lambda: getattr(fit(args, network, [], *loaders), part), SETTINGS["turns"]
    )


def noise(args: argparse.Namespace, name: str) -> dict[str, float]:
    make, side = NETWORKS[name]
    plain = partial(fit, args, make(num_classes=CLASSES), [], images(ROWS * STEPS, side))
    return compared(lambda: plain().steps, lambda: plain().steps, SETTINGS["turns"])


def measure(args: argparse.Namespace) -> None:
    rows = {
        "SelMix step, ResNet-18, head only": partial(selmix, args, "steps", True),
        "SelMix step, ResNet-18, whole network": partial(selmix, args, "steps", False),
        "SelMix refresh, ResNet-18": partial(selmix, args, "refreshes", True),
        **{
            f"FaX step, {name}, {chosen}": partial(fax, args, name, chosen)
            for name in SMALL_NETWORKS
            for chosen in FOCUSES
        },
        "Mirrored step, Kim's network, Grayscale": partial(mirror, args, "Kim's network"),
        **{f"Plain against plain, {name}": partial(noise, args, name) for name in SMALL_NETWORKS},
    }
    for row, run in rows.items():
        cell(args, "step_cost", row, args.seeds[0], SETTINGS, run)
