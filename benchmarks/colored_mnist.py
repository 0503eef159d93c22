"""Colored MNIST at a strong and a weak bias, with a small network. Scores are the last epoch's."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from benchmarks._runs import arguments, cell, quiet_trainer
from lightning_fax import AlphaScheduler, FaXDataModule, evaluate, evaluate_focus, focus, schedules
from lightning_fax.recipes import Classifier, ColoredMNIST, KimNet, SmallConvNet

ROWS: dict[str, tuple[Any, Any, str]] = {
    "plain": (focus.Grayscale, schedules.Constant(1), "mix"),
    "gray": (focus.Grayscale, schedules.Constant(0), "mix"),
    "constant 0.5": (focus.Grayscale, schedules.Constant(0.5), "mix"),
    "step at half": (focus.Grayscale, schedules.Step(0.5), "mix"),
    "mixing": (focus.Grayscale, schedules.Linear(), "mix"),
    "blending": (focus.Grayscale, schedules.Linear(), "blend"),
    "swapping": (lambda: focus.Swapped(focus.Grayscale()), schedules.Constant(0), "mix"),
    "mirroring": (focus.Grayscale, schedules.Constant(0), "mirror"),
    "mirroring, rising alpha": (focus.Grayscale, schedules.Linear(), "mirror"),
    "mixing, fixed rate": (focus.Grayscale, schedules.Linear(), "mix"),
    "RandomColor, mixing": (focus.RandomColor, schedules.Linear(), "mix"),
    "RandomColor, constant 0": (focus.RandomColor, schedules.Constant(0), "mix"),
}
STRONG_BIAS_ONLY = ("swapping", "mirroring", "mirroring, rising alpha", "mixing, fixed rate")
NETWORKS = {"SmallConvNet": partial(SmallConvNet, stride=2), "KimNet": KimNet}
SETTINGS = {
    "network": "SmallConvNet",
    "train_size": 10_000,
    "epochs": 10,
    "batch_size": 64,
    "lr": 0.03,
    "milestones": [8],
}


def run(
    args: argparse.Namespace, row: str, seed: int, settings: dict[str, Any]
) -> dict[str, float]:
    make_focus, schedule, strategy = ROWS[row]
    data = partial(
        ColoredMNIST,
        args.data,
        seed=seed,
        **{k: settings[k] for k in ("variance", "train_size", "batch_size")},
    )
    model = Classifier(
        NETWORKS[settings["network"]](), lr=settings["lr"], milestones=settings["milestones"]
    )
    wrapped = FaXDataModule(data(), focus=make_focus(), strategy=strategy)
    trainer = quiet_trainer(
        args,
        max_epochs=settings["epochs"],
        callbacks=[AlphaScheduler(schedule)],
        limit_val_batches=0,
    )
    trainer.fit(model, wrapped)
    return scores(model, data, trainer, wrapped)


def scores(
    model: Classifier, data: Callable[..., Any], trainer: Trainer, wrapped: FaXDataModule
) -> dict[str, float]:
    both = evaluate_focus(model, wrapped, trainer=trainer)
    average = evaluate(
        model, data(test_coloring="average").test_dataloader(), "accuracy", trainer=trainer
    )
    return {
        "ten_means": both["full"].value,
        "average": average.value,
        "focused": both["focused"].value,
    }


def main() -> None:
    args = arguments(__doc__)
    for seed in args.seeds:
        for variance in (0.02, 0.05):
            for row in (row for row in ROWS if variance == 0.02 or row not in STRONG_BIAS_ONLY):
                settings = {
                    **SETTINGS,
                    "variance": variance,
                    **({"milestones": []} if "fixed rate" in row else {}),
                }
                cell(
                    args,
                    "colored_mnist",
                    f"{variance}: {row}",
                    seed,
                    settings,
                    partial(run, args, row, seed, settings),
                )


if __name__ == "__main__":
    main()
