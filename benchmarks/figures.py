"""The figure of the FaX page."""

from pathlib import Path

from lightning.pytorch import seed_everything

from benchmarks._runs import arguments
from lightning_fax import FaXDataModule, focus, plots
from lightning_fax.recipes import ColoredMNIST


def main() -> None:
    args = arguments(__doc__, seeds=[0])
    seed_everything(args.seeds[0], verbose=False)
    data = FaXDataModule(ColoredMNIST(args.data, variance=0.02), focus=focus.RandomColor())
    plots.samples(data, columns=7).savefig(
        Path(__file__).parent.parent / "docs" / "figures" / "fax.png"
    )


if __name__ == "__main__":
    main()
