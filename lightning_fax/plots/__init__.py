"""Figures of scores, runs and images. They need the ``plots`` extra.

Each function returns a matplotlib ``Figure``. A notebook shows it, and ``figure.savefig("name.png")`` saves it.
"""

from importlib.util import find_spec

if not (find_spec("matplotlib") and find_spec("captum")):
    raise ImportError(
        "The figures need matplotlib and captum, the `plots` extra: "
        "`pip install matplotlib captum`."
    )

from lightning_fax.plots._classes import cells, confusion, pairs, recall
from lightning_fax.plots._curves import alpha, rounds
from lightning_fax.plots._images import grad_cam, samples
from lightning_fax.plots._logging import LogFigures

__all__ = [
    "LogFigures",
    "alpha",
    "cells",
    "confusion",
    "grad_cam",
    "pairs",
    "recall",
    "rounds",
    "samples",
]
