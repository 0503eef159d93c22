"""The figure of the FaX page, and that of every epoch of Colored MNIST."""

from pathlib import Path

import torch
from lightning.pytorch import seed_everything
from matplotlib.figure import Figure

from benchmarks._fax_tables import PUBLISHED
from benchmarks._markdown import runs_by_row
from benchmarks._runs import arguments
from lightning_fax import FaXDataModule, focus, plots
from lightning_fax.recipes import ColoredMNIST

FIGURES = Path(__file__).parents[1] / "docs" / "figures"


def epochs_of_colored_mnist() -> Figure:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for row, runs in runs_by_row("colored_mnist_full").items():
        accuracies = 100 * torch.tensor([run["accuracies"] for run in runs]).mean(0)
        (line,) = axes.plot(range(1, len(accuracies) + 1), accuracies, label=row)
        axes.plot(len(accuracies) + 3, float(PUBLISHED[row]), "<", color=line.get_color())
    axes.set(xlabel="Epoch", ylabel="Test accuracy, %")
    axes.set_title("The triangles are the published figures", fontsize="medium")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def main() -> None:
    args = arguments(__doc__, seeds=[0])
    seed_everything(args.seeds[0], verbose=False)
    data = FaXDataModule(ColoredMNIST(args.data, variance=0.02), focus=focus.RandomColor())
    plots.samples(data, columns=7).savefig(FIGURES / "fax.png")
    epochs_of_colored_mnist().savefig(FIGURES / "colored-mnist.png", dpi=120)


if __name__ == "__main__":
    main()
