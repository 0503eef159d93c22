"""Rubin's Bayesian bootstrap, which reweights the data and so never empties a rare class.

All classifiers get the same weights, so their draws are paired. A sparse matrix for each run turns the weights into a
table of counts, and the table into a ``Tally``.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fax._data import flags
from lightning_fax._data.design_effects import design_effect
from lightning_fax._data.tally import Tally
from lightning_fax._data.targets import Targets
from lightning_fax._util import limits
from lightning_fax.objectives._base import BoundObjective

_MOST_DRAWS = 500
_FEWEST_DRAWS = 100
_WORK = 2 * 10**7  # numbers that one classifier's draws may take, unless that leaves too few draws
_CHUNK = 2**22  # numbers in a temporary
_LEAST_CONCENTRATION = 0.25
_BYTES_AN_ENTRY = 100  # while the sparse matrix of several labels a sample is built


@dataclass(frozen=True)
class Draws:
    """One classifier's value in the bootstrap.

    Attributes:
        value: Its value on the data.
        center: Its value with every weight at its mean, which differs by the bootstrap's made-up rows.
        draws: Its value in each draw.
        rates: Where the value is a minimum, the rates that it is the lowest of.
        rate_draws: Those rates in each draw.
    """

    value: float
    center: float
    draws: Tensor
    rates: Tensor | None = None
    rate_draws: Tensor | None = None


@torch.no_grad()
def draw(bound: BoundObjective, targets: Targets, predictions: Sequence[Tensor]) -> list[Draws]:
    """Return the draws of each classifier, whose predictions are runs by rows. The runs are reweighted too."""
    kind = targets.task.choose(one_class=_ClassTables, tags=_LabelTables)
    tables: Any = kind(bound, targets, predictions)
    counters = [tables.counters(runs) for runs in predictions]

    rng = np.random.default_rng(0)
    values: list[list[Tensor]] = [[] for _ in predictions]
    rates: list[list[Tensor]] = [[] for _ in predictions]
    for chunk, weights in enumerate(tables.resampling.weights(len(counters[0][0]))):
        for index, by_run in enumerate(counters):
            shares = torch.from_numpy(rng.dirichlet([1] * len(by_run), weights.shape[1])).T
            if chunk == 0:  # the draw that is not random
                shares.fill_(1 / len(by_run))
            pairs = zip(shares, by_run, strict=True)
            table = sum(share * (counter @ weights) for share, counter in pairs)
            tally = tables.tally(torch.as_tensor(table).T.contiguous())
            values[index].append(bound.value(tally).double())
            candidates = bound.minimum_over(tally)
            if candidates is not None:
                rates[index].append(candidates[0])

    results = []
    for runs, (center, *draws), drawn_rates in zip(predictions, values, rates, strict=True):
        observed = targets.task.tally(targets.count(runs)).shares(bound.reads_matrices)
        candidates = bound.minimum_over(observed)
        minimum = () if candidates is None else (candidates[0], torch.cat(drawn_rates[1:]))
        value = float(bound.value(observed))
        results.append(Draws(value, float(center), torch.cat(draws), *minimum))
    return results


@dataclass(frozen=True)
class _Resampling:
    """Rows that are reweighted. The rows of one source share a weight, whose mean is 1.

    Attributes:
        sources: Each row's source: its unit, or else the set of rows that cannot be told from it.
        shapes: For each source, the shape of the gamma distribution of its weight.
    """

    sources: Tensor
    shapes: Tensor

    @classmethod
    def of(
        cls, columns: Iterable[Tensor], units: Tensor | None, stratum_sizes: Tensor
    ) -> "_Resampling":
        """Return the resampling of units or, if there are none, of rows.

        Args:
            columns: All that is counted of each row, as integers from -1 up. Rows that agree in all of it share a
                weight, so that a draw costs less than the data's size.
            units: Each row's unit, or None.
            stratum_sizes: For each row, the number of independent samples in the smallest rate that it is part of.
        """
        shapes = _concentration(stratum_sizes)
        if units is not None:
            sources = units.unique(return_inverse=True)[1]
            return cls(sources, sources.bincount(shapes) / sources.bincount())
        sources = torch.zeros(len(shapes), dtype=torch.long)
        for column in columns:
            sources = (sources * (column.max() + 2) + column + 1).unique(return_inverse=True)[1]
        return cls(sources, sources.bincount(shapes))

    def with_rows(self, shapes: Tensor) -> "_Resampling":
        """Add made-up rows at the end, each a source of its own."""
        added = len(self.shapes) + torch.arange(len(shapes))
        return _Resampling(torch.cat([self.sources, added]), torch.cat([self.shapes, shapes]))

    def weights(self, table_size: int) -> Iterator[Tensor]:
        """Yield sources by draws, a few at a time. The first draw has every weight at its mean, and is not random."""
        size = max(len(self.shapes), table_size)
        draws = min(_MOST_DRAWS, max(_FEWEST_DRAWS, _WORK // size))
        step = max(1, _CHUNK // size)
        rng = np.random.default_rng(0)
        shapes = self.shapes.numpy()[:, None]
        yield torch.ones(len(shapes), 1, dtype=torch.float64)
        for done in range(0, draws, step):
            weights = rng.standard_gamma(shapes, (len(shapes), min(step, draws - done))) / shapes
            yield torch.from_numpy(weights).clamp_min_(1e-30)

    def counter(self, rows: Tensor, places: Tensor, amounts: Tensor, size: int) -> Tensor:
        """Return the sparse matrix from ``weights`` to a table, in which ``rows`` add ``amounts`` to ``places``."""
        entries = torch.stack([places, self.sources[rows]])
        shape = size, len(self.shapes)
        return torch.sparse_coo_tensor(entries, amounts, shape, check_invariants=False).coalesce()


class _ClassTables:
    """The tables for one class a sample: confusion matrices, or else the hits, the support and the predictions.

    As in Jeffreys's interval, each cell gets two made-up rows, half a hit and half a miss. Otherwise a recall of 1
    would seem certain.
    """

    def __init__(
        self, bound: BoundObjective, targets: Targets, predictions: Sequence[Tensor]
    ) -> None:
        self.shape = targets.shape
        self.matrices = bound.reads_matrices
        self.cells = targets.cells
        groups, size = self.shape
        rows = self.cells.bincount(minlength=groups * size).double()
        effects = torch.ones_like(rows)
        if targets.units is not None:
            effects = design_effect(self.cells, targets.units, len(rows))

        # A cell's rows are scored together. Where groups overlap, their smallest group counts.
        scored = rows
        if targets.groups is not None and targets.groups.members is not None:
            by_group = targets.groups.add_up(rows.view(self.shape), 0)
            smallest = rows.new_full(self.shape, len(targets))
            for parts, sizes in zip(targets.groups.members, by_group, strict=True):
                smallest[parts] = smallest[parts].minimum(sizes)
            scored = smallest.flatten()
        samples = scored / effects

        present = rows.nonzero()[:, 0]
        self.made_up = present.repeat(2)
        self.made_up_predictions = torch.cat([present, present + 1]) % size
        halves = (rows / scored / 2)[self.made_up]
        self.amounts = torch.cat([torch.ones(len(targets)), halves * effects[self.made_up]])
        columns = [self.cells, *torch.cat(list(predictions))]
        real = _Resampling.of(columns, targets.units, samples[self.cells])
        self.resampling = real.with_rows(halves * _concentration(samples[self.made_up]))

    def counters(self, runs: Tensor) -> list[Tensor]:
        # A cell whose rows were all referred to a person gets no made-up rows.
        counted = torch.isin(self.made_up, self.cells[(runs >= 0).any(0)])
        made_up = self.made_up_predictions.where(counted, -1)
        return [self._counter(torch.cat([run, made_up])) for run in runs]

    def tally(self, table: Tensor) -> Tally:
        if self.matrices:
            shares = table / table.sum(1, keepdim=True)
            return Tally.of(shares.view(-1, *self.shape, self.shape[1]))
        parts = table.view(-1, 3, *self.shape)
        total = parts[:, 1:2].sum((2, 3), keepdim=True)
        hits, support, predicted = (parts / total).unbind(1)
        return Tally(hits, support, predicted)

    def _counter(self, predicted: Tensor) -> Tensor:
        groups, size = self.shape
        width = groups * size
        (rows,) = (predicted >= 0).nonzero().T
        cells = torch.cat([self.cells, self.made_up])[rows]
        predicted = predicted[rows]
        amounts = self.amounts[rows]
        if self.matrices:
            return self.resampling.counter(rows, cells * size + predicted, amounts, width * size)
        labels = cells % size
        places = torch.cat([cells, width + cells, 2 * width + cells - labels + predicted])
        amounts = torch.cat([amounts * (labels == predicted), amounts, amounts])
        return self.resampling.counter(rows.repeat(3), places, amounts, 3 * width)


class _LabelTables:
    """The tables for several labels a sample: each label's 2 by 2 counts, and then each group's size.

    All labels of a sample share its weight. Each label gets half a hit and half a miss, as a class does. These made-up
    rows are true negatives for the other labels.
    """

    def __init__(
        self, bound: BoundObjective, targets: Targets, predictions: Sequence[Tensor]
    ) -> None:
        counts = [targets.count(runs) for runs in predictions]
        decisions = sum(runs.numel() for runs in predictions)
        true_negatives = sum(int(part[..., 0, 0].sum()) for part in counts)
        limits.check_memory(
            _BYTES_AN_ENTRY * (decisions - true_negatives),
            "The bootstrap of these labels",
            "Use fewer validation rows.",
        )
        self.labels = targets.labels
        self.codes = None if targets.groups is None else targets.groups.codes
        self.shape = targets.shape
        groups, size = self.shape
        self.width = 4 * groups * size

        # Every run has the same entries for the made-up rows, and for the groups' sizes.
        rows = torch.arange(len(targets))
        present = targets.task.tally(counts[0]).present.flatten().nonzero()[:, 0]
        made_up = torch.cat([4 * present + 2, 4 * present + 3])
        all_rows = torch.arange(len(rows) + len(made_up))
        group_of_row = torch.cat(
            [0 * rows if self.codes is None else self.codes, made_up // (4 * size)]
        )
        self.common_rows = torch.cat([all_rows[len(rows) :], all_rows])
        self.common_places = torch.cat([made_up, self.width + group_of_row])

        ones = torch.ones(len(rows), dtype=torch.float64)
        halves = ones.new_full(made_up.shape, 0.5)
        self.amounts = torch.cat([ones, halves])
        self.resampling = _Resampling.of([rows], targets.units, len(rows) * ones).with_rows(halves)

    def counters(self, runs: Tensor) -> list[Tensor]:
        return [self._counter(run) for run in runs]

    def tally(self, table: Tensor) -> Tally:
        shares = table / table[:, self.width :].sum(1, keepdim=True)
        entries = shares[:, : self.width].view(-1, *self.shape, 4)
        return Tally.of_labels(flags.with_true_negatives(entries, shares[:, self.width :]))

    def _counter(self, predicted: Tensor) -> Tensor:
        rows, places = flags.entries(self.labels, predicted, self.codes)
        rows = torch.cat([rows, self.common_rows])
        places = torch.cat([places, self.common_places])
        size = self.width + self.shape[0]
        return self.resampling.counter(rows, places, self.amounts[rows], size)


def _concentration(stratum_sizes: Tensor) -> Tensor:
    """Return the gamma shape of one sample's weight.

    With the usual shape of 1, a rate over n samples varies too little. That matters for a mean over many small
    classes. This shape gives the unbiased variance, counting one made-up sample beside the n.
    """
    return ((stratum_sizes - 2) / (stratum_sizes + 1)).clamp_min(_LEAST_CONCENTRATION)
