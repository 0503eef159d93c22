"""The whole process's peak memory while the callback runs at iNaturalist 2018's 8,142 classes. It needs Linux."""

import argparse
import resource
from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks._runs import cell, quiet_trainer
from benchmarks.speed._timing import timed
from lightning_fax import SelMixDataModule, SelMixFineTune
from lightning_fax.recipes import Classifier

SETTINGS = {"classes": 8142, "features": 2048, "rounds": 2}


def run(args: argparse.Namespace) -> dict[str, float]:
    classes, width, rounds = SETTINGS.values()
    data = TensorDataset(torch.randn(classes, width), torch.arange(classes))
    wrapped = SelMixDataModule.from_datasets(data, data, batch_size=128, steps_per_epoch=5)
    selmix = SelMixFineTune("mean_recall", lr=0.1, offsets=False, verbose=False)
    trainer = quiet_trainer(args, max_epochs=rounds, callbacks=selmix)
    (seconds,) = timed(lambda: trainer.fit(Classifier(nn.Linear(width, classes)), wrapped))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"peak_gb": peak / 1e9, "seconds_a_round": seconds / (rounds + 1)}


def measure(args: argparse.Namespace) -> None:
    cell(
        args,
        "many_classes",
        "8,142 classes, 2,048 features",
        args.seeds[0],
        SETTINGS,
        partial(run, args),
    )
