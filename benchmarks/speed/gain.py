"""The gain against the literal sum and plain matrix products; cells against classes; the search for offsets."""

import argparse
import time
from functools import partial

import torch
from torch import Tensor

from benchmarks._runs import cell
from benchmarks.speed import _timing
from benchmarks.speed._timing import compared
from lightning_fax import Outputs, objectives
from lightning_fax._compare.offsets import search_offsets
from lightning_fax._data.groups import Groups
from lightning_fax._data.task import OneClass
from lightning_fax._scoring.score import score_table
from lightning_fax.functional import gain_matrix
from lightning_fax.objectives._binding import bind

BETA = 0.8
timed = partial(_timing.timed, clock=time.process_time)


def problem(size: int, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    counts = torch.randint(0, 3, (size, size)) + 20 * torch.eye(size, dtype=torch.long)
    return (
        counts,
        torch.randn(size, width, dtype=dtype),
        torch.randn(size, width, dtype=dtype) * 3 / width**0.5,
    )


def literal(counts: Tensor, prototypes: Tensor, weight: Tensor) -> Tensor:
    """For mean recall: G[i, j] is the sum over k and l of M[k, l] times the pair's step in row l, dotted with z_k."""
    size = len(counts)
    rates, identity = counts / counts.sum(1, keepdim=True), torch.eye(size)
    sensitivity = rates.diagonal()[:, None] * (identity - rates) / size
    gains = torch.empty(size, size)
    for i in range(size):
        for j in range(size):
            mixed = BETA * prototypes[i] + (1 - BETA) * prototypes[j]
            step = torch.outer(identity[i] - (weight @ mixed).softmax(0), mixed)
            gains[i, j] = (sensitivity * (prototypes @ step.T)).sum()
    return gains


def against_literal(size: int) -> dict[str, float]:
    tensors, found = problem(size, 64, torch.float32), []
    closed = partial(gain_matrix, "mean_recall", *tensors, beta=BETA)
    times = compared(
        lambda: [seconds for _ in range(9) for seconds in timed(closed)],
        lambda: timed(lambda: found.append(literal(*tensors))),
        turns=1 if size > 100 else 3,
    )
    torch.testing.assert_close(
        closed(), found[0], rtol=1e-3, atol=1e-4 * float(found[0].abs().max())
    )
    return times


def against_products(dtype: torch.dtype) -> dict[str, float]:
    tensors, square = problem(1000, 2048, dtype), torch.randn(1000, 1000, dtype=dtype)
    return compared(
        lambda: timed(lambda: gain_matrix("min_recall", *tensors)),
        lambda: timed(lambda: square @ square),
        9,
    )


def cells_against_classes(groups: int) -> dict[str, float]:
    """Time what a round computes from its counts: the scores and the gains."""

    def one_round(objective: objectives.Objective, counts: Tensor, weight: Tensor) -> None:
        parts = Groups.from_keys(map(str, range(len(counts)))) if counts.ndim == 3 else None
        score_table(bind(objective), OneClass(len(weight)), counts, parts)
        gain_matrix(objective, counts, prototypes, weight, smoothing=0.5)

    counts, prototypes, weight = problem(1000, 512, torch.float32)
    cells = torch.stack([problem(1000 // groups, 1, torch.float32)[0] for _ in range(groups)])
    return compared(
        lambda: timed(
            partial(one_round, objectives.WorstGroup(), cells, weight[: 1000 // groups])
        ),
        lambda: timed(partial(one_round, objectives.MinRecall(), counts, weight)),
        5,
    )


def offsets_cost(size: int) -> dict[str, float]:
    labels = torch.arange(5000) % size
    logits = torch.randn(5000, size) + 3 * torch.eye(size)[labels] - torch.linspace(0, 2, size)
    outputs = Outputs(labels, logits=logits).with_task(OneClass(size))
    search = partial(search_offsets, bind("mean_recall", outputs.targets), outputs)
    return {"seconds": min(timed(search) + timed(search))}


def measure(args: argparse.Namespace) -> None:
    for size in (10, 100, 300):
        row = f"{size} classes, against the literal sum"
        cell(
            args, "gain_cost", row, args.seeds[0], {"features": 64}, partial(against_literal, size)
        )
    for name in ("float32", "float64"):
        row = f"1,000 classes, {name}, against one matrix product"
        cell(
            args,
            "gain_cost",
            row,
            args.seeds[0],
            {"features": 2048},
            partial(against_products, getattr(torch, name)),
        )
    for groups in (2, 20, 500):
        row = f"{groups} groups of {1000 // groups} classes"
        cell(
            args,
            "gain_cost",
            row,
            args.seeds[0],
            {"features": 512},
            partial(cells_against_classes, groups),
        )
    for size in (2, 10, 100, 1000):
        cell(
            args,
            "gain_cost",
            f"offsets for {size:,} classes",
            args.seeds[0],
            {"rows": 5000},
            partial(offsets_cost, size),
        )
