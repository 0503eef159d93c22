"""Colored MNIST by the paper's protocol: all 60,000 images, 100 epochs, variance 0.02, scored at the last epoch."""

import argparse
from functools import partial

from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks._runs import arguments, cell, quiet_trainer
from lightning_fax import AlphaScheduler, FaXDataModule, focus
from lightning_fax.recipes import Classifier, ColoredMNIST, KimNet

SETTINGS = {"epochs": 100, "variance": 0.02, "train_size": 60_000, "batch_size": 128, "lr": 0.01, "focus": "Grayscale"}


def run(args: argparse.Namespace, strategy: str, seed: int) -> dict[str, float]:
    data = partial(ColoredMNIST, args.data, variance=0.02, seed=seed)
    folder = args.work / f"colored-mnist-full-{strategy}-{seed}"
    latest = ModelCheckpoint(folder, "latest", enable_version_counter=False)
    trainer = quiet_trainer(args, max_epochs=100, callbacks=[AlphaScheduler(), latest], enable_checkpointing=True)
    model = Classifier(KimNet())
    wrapped = FaXDataModule(data(), focus=focus.Grayscale(), strategy=strategy)
    trainer.fit(model, wrapped, ckpt_path=next(folder.glob("latest.ckpt"), None))
    return {
        coloring: trainer.test(model, data(test_coloring=coloring), verbose=False)[0]["test_accuracy"]
        for coloring in ("ten_means", "average")
    }


def main() -> None:
    args = arguments(__doc__, seeds=[0])
    for seed in args.seeds:
        for row, strategy in (("mixing", "mix"), ("blending", "blend")):
            cell(args, "colored_mnist_full", row, seed, SETTINGS, partial(run, args, strategy, seed))


if __name__ == "__main__":
    main()
