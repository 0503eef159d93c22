"""`fine_tune_head` against the callback: ResNet-18 on 5,000 training and 1,000 validation images of CIFAR-10."""

import argparse
import copy
from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import _heads
from benchmarks._cifar_features import Split, long_tailed_cifar
from benchmarks._runs import cell, quiet_trainer
from benchmarks.speed._timing import compared, timed
from lightning_fax import SelMixDataModule, SelMixFineTune, evaluate, fine_tune_head
from lightning_fax.recipes import Classifier, ImageNetwork
from lightning_fax.recipes._long_tail import split_by_class

SETTINGS = {
    "backbone": "timm/resnet18.a1_in1k",
    "image_size": 32,
    "steps": 2000,
    "rows": 128,
    "lr": 0.003,
}


def run(args: argparse.Namespace, seed: int) -> dict[str, float]:
    cifar = long_tailed_cifar(args)
    chosen = (
        (cifar.train_set, torch.randperm(len(cifar.train_set))[:5000]),
        (cifar.val_set, split_by_class(cifar.val_set.targets, [[100] * 10], seed)[0]),
        (cifar.test_set, slice(None)),
    )
    train, validation, test = (
        TensorDataset(part.images[rows] / 255, part.targets[rows]) for part, rows in chosen
    )
    network = ImageNetwork(SETTINGS["backbone"], 10, pretrained=True).eval()
    with torch.no_grad():
        features = torch.cat([network.features(x) for x in train.tensors[0].split(128)])
    network.head.load_state_dict(
        _heads.first_stage(Split(features, train.tensors[1]), seed).state_dict()
    )
    cached, live = (Classifier(copy.deepcopy(network), weight_decay=0) for _ in range(2))
    data = partial(SelMixDataModule.from_datasets, train, validation, batch_size=SETTINGS["rows"])
    callback = SelMixFineTune("min_recall", lr=SETTINGS["lr"], offsets=False, verbose=False)
    options = {
        "steps": SETTINGS["steps"],
        "lr": SETTINGS["lr"],
        "offsets": False,
        "trainer": quiet_trainer(args),
    }
    times = compared(
        lambda: timed(lambda: fine_tune_head(cached, data(), "min_recall", **options)),
        lambda: timed(
            lambda: quiet_trainer(args, max_steps=SETTINGS["steps"], callbacks=callback).fit(
                live, data()
            )
        ),
        turns=1,
    )
    models = {"start": network, "cached": cached, "callback": live}
    score = partial(
        evaluate,
        dataloader=DataLoader(test, 128),
        objective="min_recall",
        trainer=quiet_trainer(args),
    )
    return {
        **times,
        **{f"{name}_min_recall": score(model).value for name, model in models.items()},
    }


def measure(args: argparse.Namespace) -> None:
    for seed in args.seeds:
        cell(
            args,
            "cached_head",
            "min recall, 2,000 steps",
            seed,
            SETTINGS,
            partial(run, args, seed),
        )
