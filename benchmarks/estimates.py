"""`compare`'s estimate for its pick against the test score, on 100 long-tailed classes of two MNIST digits."""

import argparse
from functools import partial
from typing import Any

from benchmarks import _numbers
from benchmarks._ours import compared
from benchmarks._real_tasks import Split, Task
from benchmarks._runs import arguments, cell

SETTINGS = {**_numbers.SETTINGS[100], "validation_kept": 25}


def run(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    head, splits = _numbers.trained(args, 100, seed)
    train, validation, test = (Split(split.features, split.labels) for split in splits)
    validation = Split(
        *(
            field[:: SETTINGS["validation"] // SETTINGS["validation_kept"]]
            for field in validation[:2]
        )
    )
    return compared(
        args, Task(train, validation, test, [f"{n:02}" for n in range(100)]), head, "mean_recall"
    )


def main() -> None:
    args = arguments(__doc__, seeds=range(10, 13))
    for seed in args.seeds:
        cell(
            args,
            "estimates",
            "100 classes: mean recall | compare",
            seed,
            SETTINGS,
            partial(run, args, seed),
        )


if __name__ == "__main__":
    main()
