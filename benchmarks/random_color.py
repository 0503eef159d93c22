"""Kim's network on Colored MNIST at variance 0.02: what the RandomColor focus gives, and what its schedule gives."""

from functools import partial

from benchmarks._runs import arguments, cell
from benchmarks.colored_mnist import run

SETTINGS = {
    "network": "KimNet",
    "variance": 0.02,
    "train_size": 20_000,
    "epochs": 8,
    "batch_size": 32,
    "lr": 0.01,
    "milestones": [6],
}


def main() -> None:
    args = arguments(__doc__)
    for seed in args.seeds:
        for row in ("RandomColor, mixing", "RandomColor, constant 0"):
            cell(
                args, "random_color", row, seed, SETTINGS, partial(run, args, row, seed, SETTINGS)
            )


if __name__ == "__main__":
    main()
