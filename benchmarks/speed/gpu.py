"""The aims for a CUDA GPU: a ResNet-50 step, a round at 8,142 classes, and `compare` at 1,000."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks._runs import cell, quiet_trainer
from benchmarks.speed import many_classes, steps
from benchmarks.speed._timing import timed
from lightning_fax import compare
from lightning_fax.recipes._long_tail import tail_sizes

# With its tail, the training set has about 115,000 rows, as ImageNet-LT has.
SETTINGS = {"classes": 1000, "features": 2048, "largest": 534, "imbalance": 100, "validation": 20}
_SEPARATION = 3.5  # of a class's mean from the origin, in standard deviations of the noise


def thousand_classes(args: argparse.Namespace) -> dict[str, float]:
    """Time all remedies on Gaussian classes, whose head has the right weights and favours the frequent ones."""
    classes = SETTINGS["classes"]
    means = _SEPARATION * nn.functional.normalize(torch.randn(classes, SETTINGS["features"]))
    sizes = {
        "train": torch.tensor(tail_sizes(SETTINGS["largest"], SETTINGS["imbalance"], classes)),
        "val": torch.full((classes,), SETTINGS["validation"]),
    }
    loaders = {}
    for split, counts in sizes.items():
        labels = torch.arange(classes).repeat_interleave(counts)
        loaders[split] = DataLoader(TensorDataset(torch.normal(means[labels]), labels), 1024)
    head = nn.Linear(SETTINGS["features"], classes)
    head.load_state_dict({"weight": means, "bias": sizes["train"].log()})

    (seconds,) = timed(lambda: compare(nn.Sequential(head), loaders, trainer=quiet_trainer(args)))
    return {"seconds": seconds}


def against_aim(run: Callable[[], dict[str, float]], key: str, aim: float) -> dict[str, float]:
    scores = run()
    return {**scores, "measured": scores[key], "aim": aim}


def measure(args: argparse.Namespace) -> None:
    # From here on, the clock waits for the GPU and reads the wall time.
    torch.cuda.init()
    fax = partial(steps.fax, args, "ResNet-50", "Grayscale")
    selmix = partial(steps.selmix, args, "steps", False, "ResNet-50")
    rows = {
        "FaX step, ResNet-50": (fax, "ratio", 1.05),
        "SelMix step, ResNet-50": (selmix, "ratio", 1.05),
        "A round at 8,142 classes": (partial(many_classes.run, args), "seconds_a_round", 2),
        "compare at 1,000 classes": (partial(thousand_classes, args), "seconds", 60),
    }
    settings = {
        "gpu": torch.cuda.get_device_name(),
        "steps": steps.SETTINGS,
        "round": many_classes.SETTINGS,
        "compare": SETTINGS,
    }
    for row, aimed in rows.items():
        cell(args, "gpu_aims", row, args.seeds[0], settings, partial(against_aim, *aimed))
