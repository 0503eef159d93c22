"""Colored MNIST at its strongest bias, with a small network. Scores are the last epoch's."""

import argparse
from functools import partial
from typing import Any

from benchmarks._runs import arguments, cell, quiet_trainer
from lightning_fax import AlphaScheduler, FaXDataModule, evaluate, evaluate_focus, focus, schedules
from lightning_fax.recipes import Classifier, ColoredMNIST, SmallConvNet, uncolored

ROWS: dict[str, tuple[Any, Any, str]] = {
    "plain": (focus.Grayscale(), schedules.Constant(1), "mix"),
    "gray": (focus.Grayscale(), schedules.Constant(0), "mix"),
    "mixing": (focus.Grayscale(), schedules.Linear(), "mix"),
    "blending": (focus.Grayscale(), schedules.Linear(), "blend"),
    '`strategy="swap"`': (focus.Grayscale(), schedules.Linear(), "swap"),
    "mirroring at alpha 0": (focus.Grayscale(), schedules.Constant(0), "mirror"),
    "uncoloured digit, mixing": (uncolored, schedules.Linear(), "mix"),
    "`RandomColor`, mixing": (focus.RandomColor(), schedules.Linear(), "mix"),
    "`RandomColor` at alpha 0": (focus.RandomColor(), schedules.Constant(0), "mix"),
}
DATA: dict[str, Any] = {"variance": 0.02, "train_size": 10_000, "batch_size": 64}
TRAINING: dict[str, Any] = {"lr": 0.03, "milestones": [8]}
SETTINGS = {"digits": "flat", "epochs": 10, **DATA, **TRAINING}


def run(args: argparse.Namespace, row: str, seed: int) -> dict[str, float]:
    chosen_focus, schedule, strategy = ROWS[row]
    data = partial(ColoredMNIST, args.data, seed=seed, **DATA)
    model = Classifier(SmallConvNet(stride=2), **TRAINING)
    wrapped = FaXDataModule(data(), focus=chosen_focus, strategy=strategy)
    trainer = quiet_trainer(
        args,
        max_epochs=SETTINGS["epochs"],
        callbacks=[AlphaScheduler(schedule)],
        limit_val_batches=0,
    )
    trainer.fit(model, wrapped)
    both = evaluate_focus(model, wrapped, trainer=trainer)
    average_colour = data(test_coloring="average").test_dataloader()
    return {
        "ten_means": both["full"].value,
        "average": evaluate(model, average_colour, "accuracy", trainer=quiet_trainer(args)).value,
        "focused": both["focused"].value,
    }


def main() -> None:
    args = arguments(__doc__, seeds=(0, 1))
    for seed in args.seeds:
        for row in ROWS:
            cell(args, "colored_mnist", row, seed, SETTINGS, partial(run, args, row, seed))


if __name__ == "__main__":
    main()
