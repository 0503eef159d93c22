"""Supervised long-tailed CIFAR-10, with a linear head on fixed features: baselines, and SelMix for each objective."""

import argparse
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from benchmarks import _cifar_features, _heads
from benchmarks._cifar_features import Split
from benchmarks._runs import arguments, cell
from lightning_fax import Outputs, objectives, sampling
from lightning_fax._compare.offsets import search_offsets
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass
from lightning_fax.objectives._binding import bind

SETTINGS = {**_cifar_features.SETTINGS, **_heads.SETTINGS, "selmix_lrs": [3e-3]}
PAPERS = [
    *(
        "mean_recall",
        "min_recall",
        "hmean_recall",
        "gmean_recall",
        "min_head_tail_recall",
        "min_coverage",
    ),
    *(
        "mean_recall_coverage",
        "hmean_recall_coverage",
        "mean_recall_head_tail_coverage",
        "hmean_recall_head_tail_coverage",
    ),
]
RAREST = 9
OBJECTIVES: dict[str, Any] = {
    **{name: name for name in (*PAPERS, "accuracy", "macro_f1")},
    "cost: a missed rarest class costs 10": objectives.CostMatrix(
        (1 - torch.eye(10)) * torch.tensor([1] * 9 + [10])[:, None]
    ),
    "accuracy, rarest recall 0.9": objectives.Constrained(
        "accuracy", [objectives.RecallAtLeast(0.9, classes=RAREST, confidence=None)]
    ),
    "accuracy, rarest recall 0.9 at 95% confidence": objectives.Constrained(
        "accuracy", [objectives.RecallAtLeast(0.9, classes=RAREST, confidence=0.95)]
    ),
    "accuracy, every precision 0.65": objectives.Constrained(
        "accuracy", [objectives.PrecisionAtLeast(0.65, confidence=None)]
    ),
}
ALONE = {  # the sampling rules, without offsets
    "default rule": {},
    "published rule": {"sampling": sampling.Softmax(10), "smoothing": 0.0},
    "every pair as likely": {"sampling": torch.ones_like},
}


def with_offsets(head: nn.Linear, objective: Any, train: Split, validation: Split) -> nn.Linear:
    targets = Targets(OneClass(head.out_features), validation.labels)
    bound = bind(objective, targets, train_counts=train.labels.bincount())
    outputs = Outputs.of(targets, head(validation.features).detach())
    return _heads.shifted(head, search_offsets(bound, outputs))


def rows(args: argparse.Namespace, seed: int) -> dict[str, Callable[[], dict[str, Any]]]:
    train, validation, test = _cifar_features.cifar_features(args)
    plain = cache(lambda: _heads.first_stage(train, seed))

    def selmix(objective: Any, **options: Any) -> dict[str, Any]:
        head, report, _ = _heads.with_selmix(
            args, plain(), train, validation, objective, lrs=SETTINGS["selmix_lrs"], **options
        )
        heads = {
            "plain": plain(),
            "adjusted": _heads.logit_adjusted(plain(), train),
            "offsets": with_offsets(plain(), objective, train, validation),
            "selmix": head,
        }
        scores = {
            name: _heads.scores_of(head, test, objective, train) for name, head in heads.items()
        }
        return {
            **_heads.recalls(head, test, train),
            **{
                f"{name}_{part}": getattr(s, part)
                for name, s in scores.items()
                for part in ("value", "violation")
            },
            "validation_violation": report.best.violation,
            "rarest_recall": float(scores["selmix"].recall[RAREST]),
            "deepest_dip": max(report.values) - min(report.values[len(report.values) // 4 :]),
        }

    return {
        **{
            f"SelMix: {name}": partial(selmix, objective) for name, objective in OBJECTIVES.items()
        },
        **{
            name: partial(selmix, "min_recall", offsets=False, **options)
            for name, options in ALONE.items()
        },
    }


def main() -> None:
    args = arguments(__doc__)
    for seed in args.seeds:
        for row, run in rows(args, seed).items():
            cell(args, "supervised", row, seed, SETTINGS, run)


if __name__ == "__main__":
    main()
