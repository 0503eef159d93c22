"""The shipped configs of Colored MNIST, whole: 60,000 images and 100 epochs, with the test accuracy after each."""

import argparse
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarks._configs import configured, saving
from benchmarks._runs import arguments, cell
from lightning_fax import focus
from lightning_fax.recipes import ColoredMNIST

SETTINGS = {"digits": "flat", "variance": 0.02, "epochs": 100}
CONFIGS = {
    "plain": "plain",
    "gray": "gray",
    "mixing, luminance": "mixing",
    "mixing, uncoloured digit": "mixing_uncolored",
    "blending": "blending",
}


class TestEachEpoch(Callback):
    """Records the accuracy on the test images. The paper tests its gray baseline on gray images."""

    def __init__(self, data: ColoredMNIST, on_gray: bool) -> None:
        self.data = data
        self.on_gray = on_gray
        self.accuracies: list[float] = []

    @torch.no_grad()
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        right = []
        pl_module.eval()
        for images, labels in self.data.test_dataloader():
            shown = focus.Grayscale()(images) if self.on_gray else images
            right.append(pl_module(shown.to(pl_module.device)).argmax(1).cpu() == labels)
        pl_module.train()
        self.accuracies.append(round(float(torch.cat(right).double().mean()), 4))

    def state_dict(self) -> dict[str, Any]:
        return {"accuracies": self.accuracies}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.accuracies = state_dict["accuracies"]


def run(args: argparse.Namespace, row: str, seed: int) -> dict[str, Any]:
    folder = args.work / f"colored-mnist-{row}-{seed}"
    settings = {
        "seed_everything": seed,
        "data.root": args.data,
        "data.seed": seed,
        "trainer.max_epochs": SETTINGS["epochs"],
        "trainer.callbacks": [saving(folder)],
    }
    cli = configured(args, f"colored_mnist/{CONFIGS[row]}", settings)
    testing = TestEachEpoch(ColoredMNIST(args.data, seed=seed), on_gray=row == "gray")
    cli.trainer.callbacks.insert(0, testing)
    cli.trainer.fit(cli.model, cli.datamodule, ckpt_path=next(folder.glob("latest.ckpt"), None))
    return {"accuracies": testing.accuracies}


def main() -> None:
    args = arguments(__doc__, seeds=[0])
    # A confident network has denormal gradients, which slow a CPU down.
    torch.set_flush_denormal(True)
    for seed in args.seeds:
        for row in CONFIGS:
            cell(args, "colored_mnist_full", row, seed, SETTINGS, partial(run, args, row, seed))


if __name__ == "__main__":
    main()
