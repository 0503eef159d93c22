"""Add FaX, SelMix, `audit` and `compare` to six projects, and check each score against the project's own predictions.

Install the projects with `pip install -r benchmarks/projects/requirements.txt`. Nothing else is downloaded.
"""

import contextlib
import importlib
import logging
import tempfile
from functools import partial
from importlib.metadata import version

from benchmarks._runs import arguments, cell
from benchmarks.projects._checks import CHECKS, outcome_of

PROJECTS = ("torchgeo", "lightly", "tabular", "geometric", "peft", "hydra")


def main() -> None:
    args = arguments(__doc__, seeds=[0])
    args.results = args.results.resolve()
    only_one = [name for name in PROJECTS if name in args.only]
    for name in only_one or PROJECTS:
        kind = importlib.import_module(f"benchmarks.projects.on_{name}").Example
        for logger in ("lightning.pytorch", "pytorch_lightning"):
            logging.getLogger(logger).setLevel(logging.ERROR)
        for seed in args.seeds:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                project = kind(seed)
                for feature in CHECKS:
                    settings = {
                        "version": version(project.package),
                        "lines": project.lines[feature],
                    }
                    row = f"{project.package}: {feature}"
                    cell(
                        args,
                        "projects",
                        row,
                        seed,
                        settings,
                        partial(outcome_of, project, feature),
                    )


if __name__ == "__main__":
    main()
