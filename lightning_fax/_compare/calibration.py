"""Turning logits into probabilities that match the observed frequencies, and measuring how well they do."""

from collections.abc import Callable
from functools import partial
from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._compare.thresholds import Histogram
from lightning_fax._data.targets import Targets
from lightning_fax._util import draws

MOST_ENTRIES = 4_000_000  # of the logits that a fit reads
_BINS = 10
_VISIBLE = 0.02  # a smaller bias of a group's mean probability gets no remark
# The weight, in rows, of labels spread evenly. It keeps a fit finite where classes are separable.
_PRIOR_ROWS = 1.0


def fit_calibration(logits: Tensor, targets: Targets) -> tuple[float, Tensor]:
    """Return the scale, and a bias for each class, under which ``scale * logits + bias`` makes the labels likeliest.

    With one class a sample, this is bias-corrected temperature scaling (Alexandari, Kundaje and Shrikumar, 2020). The
    biases take back what offsets and class weights have added, which a temperature alone cannot. With several labels a
    sample, it is Platt scaling.
    """
    return targets.task.choose(one_class=_fit_softmax, tags=_fit_sigmoids)(logits, targets)


def _fit_softmax(logits: Tensor, targets: Targets) -> tuple[float, Tensor]:
    size = logits.shape[1]
    shuffled = torch.randperm(len(targets), generator=draws.generator("calibration"))
    rows = shuffled[: max(MOST_ENTRIES // size, 10 * size)]
    # A class may be switched off with minus infinity. Fit the others, numbered from 0.
    live = logits.isfinite().all(0)
    rows = rows[live[targets.labels[rows]]]
    labels = (live.cumsum(0) - 1)[targets.labels[rows]]
    values = logits[rows][:, live].double()

    centre = values.mean(0)
    spread = float((values - centre).std(1).mean())
    shares = (labels.bincount(minlength=values.shape[1]) + 0.5) / len(labels)
    smoothing = _PRIOR_ROWS / (len(labels) + _PRIOR_ROWS)
    loss = partial(F.cross_entropy, target=labels, label_smoothing=smoothing)
    scale, bias = _minimise(loss, values, centre, spread, shares.log(), shares)
    return scale, torch.zeros(size).masked_scatter(live, bias)


def _fit_sigmoids(logits: Tensor, targets: Targets) -> tuple[float, Tensor]:
    """Fit to a histogram of the logits, so that the cost of a step does not grow with the rows."""
    one_fold = torch.zeros(len(targets), dtype=torch.long)
    histogram = Histogram.of(logits, targets.without_groups(), one_fold)
    counts = histogram.counts[0, :, 0].double()  # bins by labels by (negatives, positives)
    values = histogram.centres[:, None]
    shares = counts.sum(2) / counts.sum((0, 2)).clamp_min(1)
    rows = counts.sum(2) + shares * _PRIOR_ROWS
    positives = counts[..., 1] + shares * _PRIOR_ROWS / 2
    by_label = positives.sum(0).clamp_min(_PRIOR_ROWS / 2)

    def loss(scaled: Tensor) -> Tensor:
        return (rows * F.softplus(scaled) - positives * scaled).sum() / by_label.sum()

    centre = (shares * values).sum(0)
    spread = float((shares * (values - centre) ** 2).sum(0).mean().sqrt())
    first_bias = (by_label / rows.sum(0).clamp_min(_PRIOR_ROWS)).logit()
    return _minimise(loss, values, centre, spread, first_bias, by_label / by_label.sum())


def _minimise(
    loss: Callable[[Tensor], Tensor],
    values: Tensor,
    centre: Tensor,
    spread: float,
    first_bias: Tensor,
    shares: Tensor,
) -> tuple[float, Tensor]:
    """Return the scale and the biases with the least ``loss(scale * values + bias)``.

    The search works on values that are standardised by ``centre`` and ``spread``. It scales each bias's step by its
    class's entry of ``shares``, so that rare classes converge as fast as common ones.
    """
    spread = spread or 1.0
    standardised = (values - centre) / spread
    log_scale = values.new_zeros((), requires_grad=True)
    step = values.new_zeros(shares.shape, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [log_scale, step], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )

    def current() -> tuple[Tensor, Tensor]:
        return log_scale.clamp(-10, 10).exp(), first_bias + step / shares.sqrt()

    def closure() -> Tensor:
        optimizer.zero_grad()
        scale, bias = current()
        value = loss(scale * standardised + bias)
        value.backward()
        return value

    optimizer.step(closure)
    scale, bias = map(Tensor.detach, current())
    scale = scale / spread
    return float(scale), (bias - scale * centre).float()


def reliability(probabilities: Tensor, targets: Targets) -> list[list[float]]:
    """Return, for each bin that has rows, their mean probability, how often that class was right, and their number.

    With two classes the probability is that of the second class, and with more it is the highest one. With several
    labels a sample, each known label counts as a row.
    """
    claims = targets.task.choose(one_class=_claims_by_row, tags=_claims_by_label)
    stated, right = claims(probabilities, targets.labels)
    bins = (stated * _BINS).long().clamp_max(_BINS - 1)
    sizes = bins.bincount().double()
    means = [bins.bincount(values.double()) / sizes for values in (stated, right)]
    return torch.stack([*means, sizes], 1)[sizes > 0].tolist()


def _claims_by_row(probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    if probabilities.shape[1] == 2:
        return probabilities[:, 1], labels == 1
    stated, classes = probabilities.max(1)
    return stated, labels == classes


def _claims_by_label(probabilities: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    known = labels >= 0
    return probabilities[known], labels[known] == 1


def calibration_error(bins: list[list[float]]) -> float:
    """Return the expected calibration error of what ``reliability`` returned."""
    rows = sum(size for *_, size in bins)
    return sum(size * abs(stated - observed) for stated, observed, size in bins) / rows


def largest_group_bias(logits: Tensor, targets: Targets) -> list[str | float] | None:
    """Find the group and the class whose mean probability is most surely off, with one class a sample.

    Returns:
        The names of both, the mean probability and the observed share. With two classes, the second is described. It
        is None if no difference is beyond chance, or there are no groups, or they overlap.
    """
    task = targets.task
    groups = targets.groups
    if groups is None or groups.members is not None:
        return None
    probabilities = task.probabilities(logits)
    sizes = groups.codes.bincount()[:, None]

    def by_group(values: Tensor) -> Tensor:
        sums = torch.zeros(len(sizes), task.num_classes, dtype=torch.float64)
        return sums.index_add_(0, groups.codes, values.double())

    stated = by_group(probabilities)
    observed = by_group(F.one_hot(targets.labels, task.num_classes))
    variance = by_group(probabilities * (1 - probabilities))
    difference = (stated - observed).abs()
    z_scores = difference / (variance + 1).sqrt() * (difference > _VISIBLE * sizes)
    if task.num_classes == 2:
        z_scores[:, 0] = 0
    # A two-sided test at 5%, with Bonferroni's correction for the number of cells.
    if z_scores.max() < NormalDist().inv_cdf(1 - 0.025 / z_scores.numel()):
        return None
    group, label = cell = divmod(int(z_scores.argmax()), task.num_classes)
    name = task.class_names[label] if task.class_names else f"class {label}"
    means = [float(sums[cell] / sizes[group]) for sums in (stated, observed)]
    return [groups.names[group], name, *means]
