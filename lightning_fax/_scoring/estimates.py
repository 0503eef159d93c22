"""How far to trust the scores of several classifiers that predicted the same rows.

Throughout, ``units`` gives each row's patient, user or day as an integer. A prediction is a class for each row, or
runs by rows where several seeds predicted them. A row whose class is -1 does not count for that classifier.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_fax._data.design_effects import design_effect, largest_effects
from lightning_fax._data.label_counts import entries, with_true_negatives
from lightning_fax._data.tally import Tally
from lightning_fax._scoring.bootstrap import Resampling, concentration
from lightning_fax._scoring.scores import as_runs, count_rows
from lightning_fax._util import limits, rates
from lightning_fax.objectives._base import TOLERANCE, Objective

_TAIL = 0.025  # of a 95% interval, on each side
_BYTES_AN_ENTRY = 100  # while the sparse matrix of several labels a sample is built


class Estimates(NamedTuple):
    """What the bootstrap says of several methods.

    Attributes:
        intervals: The 95% interval of each method's value.
        tied: The eligible methods that this data cannot tell from the best.
        estimate: The value to expect from the best on new data, allowing for its having been picked on this data.
    """

    intervals: dict[str, tuple[float, float]]
    tied: tuple[str, ...]
    estimate: float


class Draws(NamedTuple):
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


def estimate(
    objective: Objective,
    labels: Tensor,
    predictions: Mapping[str, Tensor],
    num_classes: int,
    *,
    best: str,
    eligible: Sequence[str],
    groups: Tensor | None = None,
    num_groups: int = 1,
    units: Tensor | None = None,
) -> Estimates:
    """Return the estimates for out-of-fold ``predictions``. ``best`` has the highest value among ``eligible``."""
    if not objective.needs_groups:
        groups, num_groups = None, 1
    runs = [as_runs(found, labels) for found in predictions.values()]
    draw = _draw_labels if labels.ndim == 2 else _draw
    with torch.no_grad():
        drawn = draw(
            objective.bind(sample_size=len(labels)),
            labels,
            runs,
            (num_groups, num_classes),
            groups,
            units,
        )
    return summarize(dict(zip(predictions, drawn, strict=True)), best, eligible)


def interval_of(
    objective: Objective,
    labels: Tensor,
    predicted: Tensor,
    num_classes: int,
    *,
    groups: Tensor | None = None,
    num_groups: int = 1,
    units: Tensor | None = None,
) -> tuple[float, float]:
    """Return the 95% interval of one classifier's value."""
    return estimate(
        objective,
        labels,
        {"only": predicted},
        num_classes,
        best="only",
        eligible=["only"],
        groups=groups,
        num_groups=num_groups,
        units=units,
    ).intervals["only"]


def with_sample_size(
    objective: Objective,
    labels: Tensor,
    num_classes: int,
    *,
    groups: Tensor | None = None,
    num_groups: int = 1,
    units: Tensor | None = None,
) -> Objective:
    """Return the objective for tuning several methods on these rows. It must know the groups' names already.

    Its ``confidence`` allows for rows that belong together, and for the best method being picked afterwards. Both
    outlast a later ``bind``, so a search on some of the rows and ``score_rows`` on the same rows agree.
    """
    shape, overlap = (num_groups, num_classes), objective._classes.overlap
    effects = None if units is None else largest_effects(labels, units, groups, shape, overlap)
    return objective.bind(sample_size=len(labels))._knowing(design_effects=effects, picked=True)


def summarize(methods: Mapping[str, Draws], best: str, eligible: Sequence[str]) -> Estimates:
    """Return the estimates from the methods' paired draws."""
    values = torch.tensor([methods[name].value for name in eligible], dtype=torch.float64)
    draws = torch.stack([methods[name].draws for name in eligible], 1)
    noise, leader = (draws - draws.nanmean(0)).nan_to_num(0, 0, 0), list(eligible).index(best)
    tied = tuple(
        name for name, close in zip(eligible, _tied(values, noise, leader), strict=True) if close
    )
    intervals = {name: _interval(found) for name, found in methods.items()}
    expected = max(_expected(values, noise), intervals[best][0])
    return Estimates(intervals, tuple(name for name in tied if name != best), expected)


def _tied(values: Tensor, noise: Tensor, leader: int) -> list[bool]:
    """Tukey's method: a lead must exceed what the luckiest pair of equal methods shows in 95% of the draws."""
    differences = noise[:, :, None] - noise[:, None]
    errors = differences.std(0)
    critical = rates.ratio(differences, errors).amax((1, 2)).quantile(1 - 2 * _TAIL)
    return (values[leader] - values < critical * errors[leader] + TOLERANCE).tolist()


def _expected(values: Tensor, noise: Tensor) -> float:
    """Pick the best method in each draw, and score it on what the draw left out (Tsamardinos et al., 2018).

    What a draw gives too much weight, the rest gives too little, so that score is the value less the draw's noise.
    Scoring the left-out rows themselves would empty rare classes, and bias a minimum by halving its data.
    """
    picks = (values + noise).argmax(1, keepdim=True)
    return min(float((values - noise).gather(1, picks).mean()), float(values.max()))


def _interval(found: Draws) -> tuple[float, float]:
    if found.rates is not None and found.rate_draws is not None:
        mean, variance = found.rate_draws.mean(0), found.rate_draws.var(0)
        trials = (mean * (1 - mean) / variance.clamp_min(1e-18)).clamp_min(1)
        least, most = rates.minimum_interval(found.rates, trials, _TAIL, _TAIL / len(trials))
        return float(least), float(most)
    draws = found.draws
    first, median, last = draws.nanquantile(draws.new_tensor([_TAIL, 0.5, 1 - _TAIL])).tolist()
    # Noise pulls a value such as a user's own minimum to one side. The draws show only about a third of that bias.
    bias = 3 * (float(draws.nanmean()) - found.center)
    low, high = (
        found.value + first - median - max(bias, 0),
        found.value + last - median - min(bias, 0),
    )
    is_rate = draws.min() > -TOLERANCE and draws.max() < 1 + TOLERANCE
    return (max(low, 0), min(high, 1)) if is_rate else (low, high)


def _draw(
    objective: Objective,
    labels: Tensor,
    predictions: Sequence[Tensor],
    shape: tuple[int, int],
    groups: Tensor | None,
    units: Tensor | None,
) -> list[Draws]:
    """Reweight the rows alike for all classifiers. Runs that differ by their seed are reweighted too."""
    num_groups, size = shape
    cells = labels if groups is None else groups * size + labels
    resampling, prior_cells, prior_amounts = _resampling(
        objective, cells, predictions, shape, units
    )
    # As in Jeffreys's interval, each cell gets half a hit and half a miss, or a recall of 1 would seem certain.
    prior_predictions = (
        prior_cells + (torch.arange(len(prior_cells)) >= len(prior_cells) / 2)
    ) % size
    all_cells, amounts = (
        torch.cat([cells, prior_cells]),
        torch.cat([torch.ones(len(cells)), prior_amounts]),
    )
    matrices, counters = objective._reads_matrices, []
    for runs in predictions:
        counted = torch.isin(prior_cells, cells[(runs >= 0).any(0)])
        rows = [torch.cat([run, prior_predictions.where(counted, -1)]) for run in runs]
        counters.append(
            [_counter(resampling, all_cells, run, amounts, shape, matrices) for run in rows]
        )

    tallies = [
        Tally.of_counts(count_rows(labels, runs, size, groups, num_groups), matrices)
        for runs in predictions
    ]
    return _reweighted(
        objective, resampling, counters, tallies, lambda table: _tally(table, shape, matrices)
    )


def _draw_labels(
    objective: Objective,
    labels: Tensor,
    predictions: Sequence[Tensor],
    shape: tuple[int, int],
    groups: Tensor | None,
    units: Tensor | None,
) -> list[Draws]:
    """Do what ``_draw`` does, for several labels a sample. All labels of a sample share its weight."""
    (num_groups, size), rows = shape, torch.arange(len(labels))
    counts = [count_rows(labels, runs, size, groups, num_groups) for runs in predictions]
    needed = sum(
        len(runs) * labels.numel() - int(part[..., 0, 0].sum())
        for runs, part in zip(predictions, counts, strict=True)
    )
    limits.check_memory(
        _BYTES_AN_ENTRY * needed, "The bootstrap of these labels", "Use fewer validation rows."
    )
    # Each label gets half a hit and half a miss, as in `_draw`. They are true negatives for the other labels.
    cells = counts[0][..., 1, :].sum(-1).flatten().nonzero()[:, 0]
    made_up, halves = (
        torch.cat([4 * cells + 2, 4 * cells + 3]),
        torch.full((2 * len(cells),), 0.5).double(),
    )
    sizes = torch.full((len(labels),), float(len(labels))).double()
    resampling = Resampling.of([rows], units, sizes).with_rows(halves)
    width, all_rows = 4 * num_groups * size, torch.arange(len(labels) + len(made_up))
    group_places = width + torch.cat(
        [0 * rows if groups is None else groups, made_up // (4 * size)]
    )
    amounts = torch.cat([torch.ones_like(sizes), halves])

    def counter(run: Tensor) -> Tensor:
        found, places = entries(labels, run, groups)
        found, places = (
            torch.cat([found, all_rows[len(labels) :], all_rows]),
            torch.cat([places, made_up, group_places]),
        )
        return resampling.summing(found, places, amounts[found], width + num_groups)

    def tally(table: Tensor) -> Tally:
        table = table / table[:, width:].sum(1, keepdim=True)
        return Tally.of_labels(
            with_true_negatives(table[:, :width].view(-1, *shape, 4), table[:, width:])
        )

    counters = [[counter(run) for run in runs] for runs in predictions]
    return _reweighted(
        objective,
        resampling,
        counters,
        [Tally.of_counts(part, False, True) for part in counts],
        tally,
    )


def _reweighted(
    objective: Objective,
    resampling: Resampling,
    counters: Sequence[Sequence[Tensor]],
    observed: Sequence[Tally],
    tally_of: Callable[[Tensor], Tally],
) -> list[Draws]:
    """Return each classifier's draws. ``counters`` turn weights into a table for each of its runs."""
    rng, parts = np.random.default_rng(0), [[] for _ in counters]  # type: ignore[var-annotated]
    for weights in resampling.weights(counters[0][0].shape[0]):
        for part, by_run in zip(parts, counters, strict=True):
            shares = torch.from_numpy(rng.dirichlet([1] * len(by_run), weights.shape[1])).T
            shares = shares if part else torch.full_like(shares, 1 / len(by_run))
            table = sum(
                share * (counter @ weights) for share, counter in zip(shares, by_run, strict=True)
            )
            part.append(_measure(objective, tally_of(torch.as_tensor(table).T.contiguous())))

    results = []
    for part, tally in zip(parts, observed, strict=True):
        value, lowest_of = _measure(objective, tally)
        (center, *draws), (_, *rate_draws) = zip(*part, strict=True)
        drawn_rates = None if lowest_of is None else torch.cat(rate_draws)
        results.append(
            Draws(float(value), float(center), torch.cat(draws), lowest_of, drawn_rates)
        )
    return results


def _resampling(
    objective: Objective,
    cells: Tensor,
    predictions: Sequence[Tensor],
    shape: tuple[int, int],
    units: Tensor | None,
) -> tuple[Resampling, Tensor, Tensor]:
    """Return the resampling, and the cells and sizes of its made-up rows: first half a hit a cell, then half a miss."""
    size = shape[0] * shape[1]
    rows = scored = cells.bincount(minlength=size).double()
    if objective.needs_groups and (
        overlap := objective._classes.overlap
    ):  # the smallest group that a cell is part of
        in_groups = overlap.add_up(rows.view(shape), 0)[:, None].where(
            overlap.members[..., None], len(cells)
        )
        scored = in_groups.amin(0).flatten()
    effects = torch.ones_like(rows) if units is None else design_effect(cells, units, size)
    resampling = Resampling.of(
        [cells, *torch.cat(list(predictions))], units, (scored / effects)[cells]
    )
    present = rows.nonzero()[:, 0].repeat(2)
    halves = (rows / scored / 2)[present]
    shapes = halves * concentration((scored / effects)[present])
    return resampling.with_rows(shapes), present, halves * effects[present]


def _counter(
    resampling: Resampling,
    cells: Tensor,
    predicted: Tensor,
    amounts: Tensor,
    shape: tuple[int, int],
    matrices: bool,
) -> Tensor:
    """Return the matrix that turns weights into confusion matrices, or into hits, support and predictions."""
    (rows,), size, width = (predicted >= 0).nonzero().T, shape[1], shape[0] * shape[1]
    cells, predicted, amounts = cells[rows], predicted[rows], amounts[rows].double()
    if matrices:
        return resampling.summing(rows, cells * size + predicted, amounts, width * size)
    labels = cells % size
    places = torch.cat([cells, width + cells, 2 * width + cells - labels + predicted])
    amounts = torch.cat([amounts * (labels == predicted), amounts, amounts])
    return resampling.summing(rows.repeat(3), places, amounts, 3 * width)


def _tally(table: Tensor, shape: tuple[int, int], matrices: bool) -> Tally:
    """Return the tally of draws by what ``_counter`` counts."""
    if matrices:
        return Tally.of((table / table.sum(1, keepdim=True)).view(-1, *shape, shape[1]))
    parts = table.view(-1, 3, *shape)
    return Tally(*(parts / parts[:, 1:2].sum((2, 3), keepdim=True)).unbind(1))  # type: ignore[arg-type]


def _measure(objective: Objective, tally: Tally) -> tuple[Tensor, Tensor | None]:
    """Return the value and, for a minimum, the rates that it is the lowest of."""
    candidates = objective._minimum_over(tally)
    return objective._on_tally(
        "__call__", tally
    ).double(), None if candidates is None else candidates[0]
