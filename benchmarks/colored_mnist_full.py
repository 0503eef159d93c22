"""Colored MNIST by the paper's protocol: all 60,000 images, 100 epochs, variance 0.02, scored at the last epoch."""

import argparse
from functools import partial

from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks._runs import arguments, cell, quiet_trainer
from benchmarks.colored_mnist import ROWS, scores
from lightning_fax import AlphaScheduler, FaXDataModule
from lightning_fax.recipes import Classifier, ColoredMNIST, KimNet

SETTINGS = {
    "epochs": 100,
    "variance": 0.02,
    "train_size": 60_000,
    "batch_size": 128,
    "lr": 0.01,
    "focus": "Grayscale",
}


def run(args: argparse.Namespace, row: str, seed: int) -> dict[str, float]:
    make_focus, schedule, strategy = ROWS[row]
    data = partial(ColoredMNIST, args.data, variance=0.02, seed=seed)
    folder = args.work / f"colored-mnist-full-{row}-{seed}"
    callbacks = [
        AlphaScheduler(schedule),
        ModelCheckpoint(folder, "latest", enable_version_counter=False),
    ]
    trainer = quiet_trainer(
        args, max_epochs=100, callbacks=callbacks, enable_checkpointing=True, limit_val_batches=0
    )
    model, wrapped = (
        Classifier(KimNet()),
        FaXDataModule(data(), focus=make_focus(), strategy=strategy),
    )
    trainer.fit(model, wrapped, ckpt_path=next(folder.glob("latest.ckpt"), None))
    return scores(model, data, trainer, wrapped)


def main() -> None:
    args = arguments(__doc__, seeds=[0])
    for seed in args.seeds:
        for row in ("gray", "swapping", "mixing", "blending"):
            cell(args, "colored_mnist_full", row, seed, SETTINGS, partial(run, args, row, seed))


if __name__ == "__main__":
    main()
