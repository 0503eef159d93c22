"""Turning scores into probabilities that match the observed frequencies, and measuring how well they do."""

from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._compare.thresholds import Histogram
from lightning_fax._util import draws

BINS = 10
_VISIBLE = 0.02  # a smaller bias of a group's mean probability gets no remark
MOST_ENTRIES = 4_000_000  # of the scores that a fit reads
_PRIOR_ROWS = 1.0  # the weight, in rows, of labels spread evenly; it keeps the fit finite where classes are separable


def fit_calibration(scores: Tensor, labels: Tensor) -> tuple[float, Tensor]:
    """Return the scale and the bias for each class with which softmax(scale * scores + bias) is likeliest.

    This is bias-corrected temperature scaling (Alexandari, Kundaje and Shrikumar, 2020). The biases take back what
    offsets and class weights have added, which a temperature alone cannot.
    """
    if labels.ndim == 2:
        return _fit_label_calibration(Histogram.of(scores, labels))
    size = scores.shape[1]
    rows = torch.randperm(len(labels), generator=draws.generator("calibration"))[
        : max(MOST_ENTRIES // size, 10 * size)
    ]
    live = scores.isfinite().all(0)  # a class may be switched off with minus infinity
    rows = rows[live[labels[rows]]]
    values, targets = scores[rows][:, live].double(), (live.cumsum(0) - 1)[labels[rows]]
    centre = values.mean(0)
    spread = float((values - centre).std(1).mean()) or 1.0
    values = (values - centre) / spread
    shares = (targets.bincount(minlength=values.shape[1]) + 0.5) / len(targets)
    log_scale, step = (
        torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in ((), shares.shape)
    )
    optimizer = torch.optim.LBFGS(
        [log_scale, step], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )

    def bias() -> Tensor:
        return (
            shares.log() + step / shares.sqrt()
        )  # so that rare classes converge as fast as common ones

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = log_scale.clamp(-10, 10).exp() * values + bias()
        value = F.cross_entropy(
            logits, targets, label_smoothing=_PRIOR_ROWS / (len(targets) + _PRIOR_ROWS)
        )
        value.backward()
        return value

    optimizer.step(loss)
    scale = float(log_scale.detach().clamp(-10, 10).exp()) / spread
    return scale, torch.zeros(size).masked_scatter(
        live, (bias().detach() - scale * centre).float()
    )


def _fit_label_calibration(histogram: Histogram) -> tuple[float, Tensor]:
    """Return the same for sigmoid(scale * scores + bias), with several labels a sample. This is Platt scaling."""
    counts, edges = histogram.counts[0, :, 0].double(), histogram.edges
    rows, values = counts.sum(2), ((edges[:-1] + edges[1:]) / 2)[:, None]
    shares = rows / rows.sum(0).clamp_min(1)
    positives, rows = counts[..., 1] + shares * _PRIOR_ROWS / 2, rows + shares * _PRIOR_ROWS
    centre, total = (shares * values).sum(0), positives.sum(0).clamp_min(_PRIOR_ROWS / 2)
    spread = float((shares * (values - centre) ** 2).sum(0).mean().sqrt()) or 1.0
    start = (total / rows.sum(0).clamp_min(_PRIOR_ROWS)).logit()
    log_scale, step = (
        torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in ((), total.shape)
    )
    optimizer = torch.optim.LBFGS(
        [log_scale, step], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )

    def scale_and_bias() -> tuple[Tensor, Tensor]:
        scale = log_scale.clamp(-10, 10).exp() / spread
        return scale, start + step * (total.sum() / total).sqrt() - scale * centre

    def loss() -> Tensor:
        optimizer.zero_grad()
        scale, bias = scale_and_bias()
        logits = scale * values + bias
        value = (rows * F.softplus(logits) - positives * logits).sum() / total.sum()
        value.backward()
        return value

    optimizer.step(loss)
    scale, bias = (part.detach() for part in scale_and_bias())
    return float(scale), bias.float()


def reliability(probabilities: Tensor, labels: Tensor) -> list[list[float]]:
    """Return, for each bin that has rows, their mean probability, how often that class was right, and their number.

    With two classes the probability is that of the second class, and with more it is the highest one. With several
    labels a sample, each known label counts as a row.
    """
    if labels.ndim == 2:
        stated, classes, labels = probabilities[labels >= 0], torch.tensor(1), labels[labels >= 0]
    else:
        stated, classes = (
            (probabilities[:, 1], torch.tensor(1))
            if probabilities.shape[1] == 2
            else probabilities.max(1)
        )
    bins = (stated * BINS).long().clamp_max(BINS - 1)
    sizes = bins.bincount(minlength=BINS).double()
    sums = [bins.bincount(values.double(), BINS) for values in (stated, labels == classes)]
    return torch.stack([sums[0] / sizes, sums[1] / sizes, sizes], 1)[sizes > 0].tolist()


def calibration_error(bins: list[list[float]]) -> float:
    """Return the expected calibration error of what ``reliability`` returned."""
    return sum(size * abs(stated - observed) for stated, observed, size in bins) / sum(
        size for *_, size in bins
    )


def largest_group_bias(
    probabilities: Tensor, labels: Tensor, groups: Tensor
) -> tuple[int, int, float, float] | None:
    """Return the group, the class, its mean probability there and its observed share, if they differ beyond chance.

    With two classes, it is the second that is described.
    """
    size, sizes = probabilities.shape[1], groups.bincount()[:, None].double()
    stated, observed, variance = (
        sizes.new_zeros(len(sizes), size).index_add_(0, groups, values.double())
        for values in (probabilities, F.one_hot(labels, size), probabilities * (1 - probabilities))
    )
    surprise = ((stated - observed).abs() / (variance + 1).sqrt()) * (
        (stated - observed).abs() > _VISIBLE * sizes
    )
    surprise[:, 0] *= size > 2
    group, label = divmod(int(surprise.argmax()), size)
    if surprise[group, label] < NormalDist().inv_cdf(1 - 0.025 / surprise.numel()):
        return None
    return (
        group,
        label,
        float(stated[group, label] / sizes[group]),
        float(observed[group, label] / sizes[group]),
    )
