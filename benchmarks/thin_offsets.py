"""SelMix with and without offsets, on 100 long-tailed classes with 50 validation samples each."""

import argparse
import copy
import warnings
from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks import _numbers
from benchmarks._heads import recalls
from benchmarks._runs import arguments, cell, quiet_trainer
from lightning_fax import SelMixDataModule, SelMixFineTune, fine_tune_head
from lightning_fax.recipes import Classifier

SETTINGS = {
    **_numbers.SETTINGS[100],
    "validation_kept": 50,
    "callback_rounds": 10,
    "callback_lr": 3e-3,
}


def run(args: argparse.Namespace, seed: int, with_callback: bool) -> dict[str, float]:
    head, (train, validation, test) = _numbers.trained(args, 100, seed)
    kept = slice(None, None, SETTINGS["validation"] // SETTINGS["validation_kept"])
    datasets = (
        TensorDataset(train.features, train.labels),
        TensorDataset(validation.features[kept], validation.labels[kept]),
    )
    scores = {}
    for name, offsets in {"with": True, "without": False}.items():
        torch.manual_seed(seed)
        tuned, data = (
            copy.deepcopy(head),
            SelMixDataModule.from_datasets(*datasets, batch_size=128),
        )
        with warnings.catch_warnings(action="ignore"):
            if with_callback:
                selmix = SelMixFineTune(lr=SETTINGS["callback_lr"], offsets=offsets, verbose=False)
                trainer = quiet_trainer(
                    args, max_epochs=SETTINGS["callback_rounds"], callbacks=selmix
                )
                trainer.fit(Classifier(tuned), data)
            else:
                fine_tune_head(
                    nn.Sequential(tuned), data, offsets=offsets, trainer=quiet_trainer(args)
                )
        scores |= {f"{key}_{name}": value for key, value in recalls(tuned, test, train).items()}
    return scores


def main() -> None:
    args = arguments(__doc__, seeds=range(13, 16))
    for seed in args.seeds:
        for row, with_callback in {"SelMixFineTune": True, "fine_tune_head": False}.items():
            cell(
                args, "thin_offsets", row, seed, SETTINGS, partial(run, args, seed, with_callback)
            )


if __name__ == "__main__":
    main()
