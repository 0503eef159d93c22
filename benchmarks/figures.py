"""The README's two figures. The SelMix one is the first seed of the supervised table's min recall row."""

import argparse
from pathlib import Path

from lightning.pytorch import seed_everything
from matplotlib.figure import Figure
from torch import nn

from benchmarks import _cifar_features, _heads
from benchmarks._runs import arguments
from lightning_fax import FaXDataModule, ObjectiveMetric, Scores, focus, plots
from lightning_fax.recipes import ColoredMNIST

FOLDER = Path(__file__).parent.parent / "docs" / "figures"
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def fax(args: argparse.Namespace) -> Figure:
    data = FaXDataModule(ColoredMNIST(args.data, variance=0.02), focus=focus.RandomColor())
    return plots.samples(data, columns=7)


def selmix(args: argparse.Namespace) -> Figure:
    train, validation, test = _cifar_features.cifar_features(args)

    def scores(head: nn.Linear) -> Scores:
        metric = ObjectiveMetric("min_recall", len(CLASSES), class_names=CLASSES)
        metric.update(head(test.features).detach(), test.labels)
        return metric.scores()

    before = _heads.first_stage(train, args.seeds[0])
    after, _, _ = _heads.with_selmix(args, before, train, validation, "min_recall")
    return plots.recall(scores(before), scores(after))


def main() -> None:
    args = arguments(__doc__, seeds=[0])
    FOLDER.mkdir(exist_ok=True)
    for draw in (fax, selmix):
        if args.only in draw.__name__:
            seed_everything(args.seeds[0], verbose=False)
            draw(args).savefig(FOLDER / f"{draw.__name__}.png")


if __name__ == "__main__":
    main()
