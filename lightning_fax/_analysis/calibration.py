"""Turning scores into probabilities that match the observed frequencies, and measuring how well they do."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._core import draws

BINS = 10
_MOST_ENTRIES = 4_000_000  # of the scores that a fit reads
_PRIOR_ROWS = 1.0  # the weight, in rows, of labels spread evenly; it keeps the fit finite where classes are separable


def fit_calibration(scores: Tensor, labels: Tensor) -> tuple[float, Tensor]:
    """Return the scale and the bias for each class with which softmax(scale * scores + bias) is likeliest.

    This is bias-corrected temperature scaling (Alexandari, Kundaje and Shrikumar, 2020). The biases take back what
    offsets and class weights have added, which a temperature alone cannot.
    """
    size = scores.shape[1]
    rows = torch.randperm(len(labels), generator=draws.generator("calibration"))[
        : max(_MOST_ENTRIES // size, 10 * size)
    ]
    live = scores.isfinite().all(0)  # a class may be switched off with minus infinity
    rows = rows[live[labels[rows]]]
    values, targets = scores[rows][:, live].double(), (live.cumsum(0) - 1)[labels[rows]]
    centre = values.mean(0)
    spread = float((values - centre).std(1).mean()) or 1.0
    values = (values - centre) / spread
    shares = (targets.bincount(minlength=values.shape[1]) + 0.5) / len(targets)
    log_scale, step = (torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in ((), shares.shape))
    optimizer = torch.optim.LBFGS([log_scale, step], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def bias() -> Tensor:
        return shares.log() + step / shares.sqrt()  # so that rare classes converge as fast as common ones

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = log_scale.clamp(-10, 10).exp() * values + bias()
        value = F.cross_entropy(logits, targets, label_smoothing=_PRIOR_ROWS / (len(targets) + _PRIOR_ROWS))
        value.backward()
        return value

    optimizer.step(loss)
    scale = float(log_scale.detach().clamp(-10, 10).exp()) / spread
    return scale, torch.zeros(size).masked_scatter(live, (bias().detach() - scale * centre).float())


def reliability(probabilities: Tensor, labels: Tensor) -> list[list[float]]:
    """Return, for each bin that has rows, their mean probability, how often that class was right, and their number.

    With two classes the probability is that of the second class, and with more it is the highest one.
    """
    stated, classes = (probabilities[:, 1], 1) if probabilities.shape[1] == 2 else probabilities.max(1)
    bins = (stated * BINS).long().clamp_max(BINS - 1)
    sizes = bins.bincount(minlength=BINS).double()
    sums = [bins.bincount(values.double(), BINS) for values in (stated, labels == classes)]
    return torch.stack([sums[0] / sizes, sums[1] / sizes, sizes], 1)[sizes > 0].tolist()


def calibration_error(bins: list[list[float]]) -> float:
    """Return the expected calibration error of what ``reliability`` returned."""
    return sum(size * abs(stated - observed) for stated, observed, size in bins) / sum(size for *_, size in bins)
