"""Min recall on long-tailed CIFAR-10 against the size of the validation set, which both methods overfit."""

import argparse
from functools import partial

import torch

from benchmarks import _cifar_features, _heads
from benchmarks._runs import arguments, cell
from benchmarks.supervised import SETTINGS, with_offsets


def run(args: argparse.Namespace, method: str, size: int, seed: int) -> dict[str, float]:
    train, whole, test = _cifar_features.cifar_features(args)
    head = _heads.first_stage(train, seed)
    order = torch.randperm(len(whole.labels), generator=torch.Generator().manual_seed(seed))
    kept = torch.cat([order[whole.labels[order] == label][:size] for label in range(10)])
    validation = _cifar_features.Split(whole.features[kept], whole.labels[kept])
    if method == "SelMix":
        head = _heads.with_selmix(
            args, head, train, validation, "min_recall", lrs=SETTINGS["selmix_lrs"]
        )[0]
    else:
        head = with_offsets(head, "min_recall", train, validation)
    return {
        "validation_min_recall": _heads.recalls(head, validation, train)["min_recall"],
        **_heads.recalls(head, test, train),
    }


def main() -> None:
    args = arguments(__doc__)
    for seed in args.seeds:
        for size in (20, 100, 500):
            for method in ("offsets alone", "SelMix"):
                cell(
                    args,
                    "validation_size",
                    f"{size} a class: {method}",
                    seed,
                    SETTINGS,
                    partial(run, args, method, size, seed),
                )


if __name__ == "__main__":
    main()
