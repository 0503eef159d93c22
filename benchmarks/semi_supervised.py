"""Semi-supervised long-tailed CIFAR-10 on fixed features: SelMix with and without the pool, and controls."""

import argparse
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import _cifar_features, _heads
from benchmarks._real_tasks import Split, cifar10
from benchmarks._runs import arguments, cell
from lightning_fax.recipes._long_tail import split_by_class, tail_sizes

SETTINGS = {
    **_cifar_features.SETTINGS,
    **_heads.SETTINGS,
    "labelled": 1500,
    "unlabeled": 3000,
    "selmix_lrs": [3e-3],
}


def rows(args: argparse.Namespace, seed: int) -> dict[str, Callable[[], dict[str, float]]]:
    task = cifar10(args, seed)
    sizes = [
        tail_sizes(SETTINGS[part], SETTINGS["imbalance"], 10) for part in ("labelled", "unlabeled")
    ]
    train, pool = (
        Split(task.train.features[part], task.train.labels[part])
        for part in split_by_class(task.train.labels, sizes, seed)
    )
    plain = cache(lambda: _heads.first_stage(train, seed))

    def guesses() -> Tensor:
        return _heads.logit_adjusted(plain(), train)(pool.features).argmax(1)

    def retrained(labels: Tensor) -> nn.Linear:
        both = Split(torch.cat([train.features, pool.features]), torch.cat([train.labels, labels]))
        return _heads.logit_adjusted(_heads.first_stage(both, seed), both)

    def selmix(objective: str, unlabeled: Tensor | None = None, **options: Any) -> nn.Linear:
        # With offsets, round 0 often wins, and would hide what the pool does.
        options = {
            "offsets": False,
            "unlabeled": unlabeled,
            "lrs": SETTINGS["selmix_lrs"],
            **options,
        }
        return _heads.with_selmix(args, plain(), train, task.validation, objective, **options)[0]

    def scores(make: Callable[[], nn.Linear]) -> dict[str, float]:
        head = make()
        tail = _heads.scores_of(head, pool, "accuracy", train).precision[-3:].mean()
        return {**_heads.recalls(head, task.test, train), "tail_precision_in_pool": float(tail)}

    heads = {
        "plain": plain,
        "logit adjustment": lambda: _heads.logit_adjusted(plain(), train),
        "self-training on the pool, then logit adjustment": lambda: retrained(guesses()),
        "SelMix: min_recall, no pool": lambda: selmix("min_recall"),
        "SelMix: min_recall, with the pool": lambda: selmix("min_recall", pool.features),
        "SelMix: mean_recall, no pool": lambda: selmix("mean_recall"),
        "SelMix: mean_recall, with the pool": lambda: selmix("mean_recall", pool.features),
        "control: mean_recall, with no partner at all": lambda: selmix("mean_recall", beta_min=1),
        "control: mean_recall, with the pool's rightly guessed images": lambda: selmix(
            "mean_recall", pool.features[guesses() == pool.labels]
        ),
        "control: the pool with its true labels, then logit adjustment": lambda: retrained(
            pool.labels
        ),
    }
    return {name: partial(scores, make) for name, make in heads.items()}


def main() -> None:
    args = arguments(__doc__)
    for seed in args.seeds:
        for row, run in rows(args, seed).items():
            cell(args, "semi_supervised", row, seed, SETTINGS, run)


if __name__ == "__main__":
    main()
