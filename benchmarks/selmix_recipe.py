"""SelMix's own recipes, from the shipped configs: a first stage, and then SelMix beside the remedies of `compare`.

All have fewer steps than the configs, and the semi-supervised ones have a smaller network too.
"""

import argparse
import itertools
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.datasets import MNIST

from benchmarks._configs import configured, saving
from benchmarks._runs import arguments, cell, quiet_trainer
from lightning_fax import SelMixFineTune, compare, evaluate
from lightning_fax.cli import FaXCLI
from lightning_fax.recipes import LongTailedCIFAR, ResNet32

Changes = dict[str, Any]

OBJECTIVES = ("mean_recall", "min_recall")
BASELINES = ("as_is", "logit_adjustment", "offsets", "refit")

NO_POOL: Changes = {"selmix.unlabeled": None}
# What `SelMixFineTune(objective, lr=3e-3)` does with a module that has the usual momentum.
OUR_DEFAULTS: Changes = NO_POOL | {
    "model.momentum": 0.9,
    "model.freeze_norms": False,
    "selmix.lr": 3e-3,
    "selmix.freeze_backbone": True,
    "selmix.sampling": "ScaledSoftmax",
    "selmix.smoothing": 0.5,
    "selmix.offsets": True,
    "trainer.max_epochs": 10,
}
VARIANTS: dict[str, Changes] = {
    "authors": {},
    "authors, no pool": NO_POOL,
    "authors, no partner": NO_POOL | {"selmix.beta_min": 1.0},
    "authors, frozen backbone": {"selmix.freeze_backbone": True},
    "authors, offsets": {"selmix.offsets": True},
    "our defaults": OUR_DEFAULTS,
    "our defaults, lower rate": OUR_DEFAULTS | {"selmix.lr": 3e-4},
}


class Network(nn.Sequential):
    """Five convolutions with BatchNorm, which stand in for WRN-28-2 on a CPU."""

    def __init__(self, num_classes: int = 10) -> None:
        layers: list[nn.Module] = []
        shapes = [(3, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]
        for inputs, outputs, stride in shapes:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True)]
        pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        super().__init__(*layers, *pooling, nn.Linear(64, num_classes))
        self.to(memory_format=torch.channels_last)


class ChannelsLastResNet32(ResNet32):
    """The same network in the memory format in which a CPU trains it a quarter faster."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__(num_classes)
        self.to(memory_format=torch.channels_last)


class LongTailedMNIST(LongTailedCIFAR):
    """MNIST in the place of CIFAR-10, which has enough images for a balanced pool. No digit is mirrored."""

    _flip = False

    def prepare_data(self) -> None:
        MNIST(self.root, download=True)

    def _load(self, split: str) -> tuple[Tensor, Tensor]:
        digits = MNIST(self.root, train=split == "train")
        return F.pad(digits.data, (2, 2, 2, 2))[:, None].expand(-1, 3, -1, -1), digits.targets


class Recipe(NamedTuple):
    folder: str
    both_stages: Changes
    first_stage: Changes
    rounds: int  # of 50 steps each
    variants: tuple[str, ...]


_SMALL: Changes = {"model.network": "benchmarks.selmix_recipe.Network"}
_MNIST: Changes = {"data": "benchmarks.selmix_recipe.LongTailedMNIST"}
_EMA = {"class_path": "EMAWeightAveraging", "init_args": {"decay": 0.995}}
RECIPES = {
    "long-tailed pool": Recipe(
        "semi_supervised/cifar10", _SMALL, {"trainer.max_steps": 4500}, 40, tuple(VARIANTS)
    ),
    "balanced pool": Recipe(
        "semi_supervised/cifar10",
        _SMALL | _MNIST | {"data.unlabeled_imbalance": 1},
        {"trainer.max_steps": 1500},
        40,
        ("authors", "authors, no pool", "our defaults"),
    ),
    "supervised": Recipe(
        "supervised/cifar10",
        {"model.network": "benchmarks.selmix_recipe.ChannelsLastResNet32"},
        {"trainer.max_epochs": 30, "model.warmup_epochs": 1, "model.milestones": [24, 27]},
        20,
        ("authors", "our defaults"),
    ),
}


def built(args: argparse.Namespace, recipe: Recipe, config: str, changes: Changes) -> FaXCLI:
    """Use `cifar10-lt-train.npz` and `cifar10-test.npz` where the data folder has them, and download otherwise."""
    data: Changes = {"data.root": args.data, "data.num_workers": 0}
    for split, name in ("train", "cifar10-lt-train.npz"), ("test", "cifar10-test.npz"):
        if Path(args.data, name).exists():
            data[f"data.{split}_file"] = str(Path(args.data, name))
    return configured(args, f"{recipe.folder}/{config}", recipe.both_stages | data | changes)


def first_stage(args: argparse.Namespace, name: str) -> Path:
    """Return the first stage's checkpoint. It is trained once, and serves every seed."""
    recipe = RECIPES[name]
    folder = args.work / f"first-stage-{name}"
    if not (folder / "finished.ckpt").exists():
        averaging = [] if name == "supervised" else [_EMA]
        trainer = {
            "trainer.callbacks": [*averaging, saving(folder)],
            "trainer.limit_val_batches": 0,
        }
        cli = built(args, recipe, "first_stage", recipe.first_stage | trainer)
        latest = next(folder.glob("latest.ckpt"), None)
        cli.trainer.fit(cli.model, cli.datamodule, ckpt_path=latest)
        (folder / "latest.ckpt").rename(folder / "finished.ckpt")
    return folder / "finished.ckpt"


def second_stage(args: argparse.Namespace, name: str, seed: int, changes: Changes) -> FaXCLI:
    settings = {
        "seed_everything": seed,
        "selmix.init_from": str(first_stage(args, name)),
        "selmix.verbose": False,
        "trainer.enable_checkpointing": False,
        "trainer.max_epochs": RECIPES[name].rounds,
        "data.batch_size": 250,  # of held-out data only, as the config sets that of SelMix
    }
    return built(args, RECIPES[name], "min_recall", settings | changes)


def recalls(recall: Tensor) -> dict[str, Any]:
    return {
        "mean_recall": float(recall.mean()),
        "min_recall": float(recall.min()),
        "recall": [round(value, 4) for value in recall.tolist()],
    }


def fine_tuned(
    args: argparse.Namespace, name: str, objective: str, variant: str, seed: int
) -> dict[str, Any]:
    changes = dict(VARIANTS[variant])
    if objective != "min_recall" or variant.startswith("our"):  # the config has their sharpness
        changes["selmix.objective"] = objective
    cli = second_stage(args, name, seed, changes)
    cli.trainer.fit(cli.model, cli.datamodule)
    (selmix,) = (found for found in cli.trainer.callbacks if isinstance(found, SelMixFineTune))
    test = evaluate(cli.model, cli.datamodule.test_dataloader(), trainer=quiet_trainer(args))
    return recalls(test.recall) | {
        "validation": selmix.report.best.value,
        "best_round": selmix.report.best_round,
        "rounds": [round(value, 4) for value in selmix.report.values],
    }


def compared(args: argparse.Namespace, name: str, objective: str, seed: int) -> dict[str, Any]:
    """Score the simple remedies on the first stage's model, and the one that ``compare`` picks of all."""
    cli = second_stage(args, name, seed, NO_POOL)
    cli.model.load_state_dict(torch.load(first_stage(args, name))["state_dict"])
    found = compare(cli.model, cli.datamodule, objective, trainer=quiet_trainer(args))
    scores = {method: recalls(found.test[method].recall) for method in BASELINES}
    return {**scores, "pick": recalls(found.test[found.best].recall), "picked": found.best}


def main() -> None:
    args = arguments(__doc__, seeds=[1])
    for seed, name, objective in itertools.product(args.seeds, RECIPES, OBJECTIVES):
        recipe = RECIPES[name]
        settings = {"first_stage": recipe.first_stage, "rounds": recipe.rounds}
        run = partial(compared, args, name, objective, seed)
        cell(args, "selmix_recipe", f"{name} | {objective} | compare", seed, settings, run)
        for variant in recipe.variants:
            row = f"{name} | {objective} | {variant}"
            run = partial(fine_tuned, args, name, objective, variant, seed)
            cell(args, "selmix_recipe", row, seed, settings | VARIANTS[variant], run)


if __name__ == "__main__":
    main()
