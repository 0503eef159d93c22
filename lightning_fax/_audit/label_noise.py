"""A model of label noise, which tells a wrong label from a classifier that is merely unsure."""

import torch
from torch import Tensor
from torch.nn import functional as F

_FITTED_VALUES = 2_000_000  # the model is fitted to at most so many rows times classes
_USUAL_LOG_ODDS = -4.0  # of a slip, and of a confusion, before any data is seen
# Of the rows that most surely have a class, so many and such a share must have its partner's label.
_FEWEST_CONFUSED = 5
_LEAST_CONFUSED = 0.05


def judge_labels(logits: Tensor, labels: Tensor, splits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's probabilities of its true class, and the probability that its label is wrong.

    A label is taken to be drawn from the calibrated probabilities, or to be a slip that has nothing to do with the
    sample, or to be that of the one class with which its own is confused. The rates are fitted by maximum likelihood.
    Each split has a calibration of its own, so a classifier that does worse on one casts no doubt on its labels.

    Args:
        logits: For each row, those of a classifier that was not fitted to it.
        labels: Each row's given class.
        splits: Each row's split, numbered from 0.
    """
    num_classes = logits.shape[1]
    num_splits = int(splits.max()) + 1
    predicted = logits.argmax(1)
    partners = _partners(logits, labels)[predicted]
    usual_scale = _usual_scale(logits)

    # Each parameter is a deviation from what is usual, and has a normal prior.
    shapes = (num_splits, 1), (num_splits, num_classes), (), num_classes, num_classes
    parameters = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    log_scales, offsets, slips, slip_classes, confusions = parameters

    def chances(step: int) -> tuple[Tensor, Tensor, Tensor]:
        """For every ``step``-th row: of each true class, of its label as a right one, and as a wrong one."""
        given, best, partner, split = (
            column[::step] for column in (labels, predicted, partners, splits)
        )
        scales = usual_scale * log_scales[split].exp()
        classes = (logits[::step] * scales + offsets[split]).softmax(1)
        of_given, of_best = classes.gather(1, torch.stack([given, best], 1)).T

        confusion_rate = (_USUAL_LOG_ODDS + 1.5 * confusions).sigmoid()[best] * (partner >= 0)
        confused = of_best * confusion_rate
        slip_rate = (_USUAL_LOG_ODDS + 2 * slips).sigmoid()
        slipped = slip_rate * slip_classes.softmax(0)[given]
        # A slip can land on the true class.
        right = (1 - slip_rate) * (of_given - confused * (given == best)) + slipped * of_given
        wrong = (1 - slip_rate) * confused * (given == partner) + slipped * (1 - of_given)
        return classes, right + 1e-30, wrong

    optimizer = torch.optim.LBFGS(parameters, max_iter=30, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        _, right, wrong = chances(step=1 + logits.numel() // _FITTED_VALUES)
        priors = sum(parameter.square().sum() for parameter in parameters)
        value = (priors - (right + wrong).log().sum()) / len(right)
        value.backward()
        return value

    optimizer.step(loss)  # which turns gradients on for the loss
    with torch.no_grad():
        classes, right, wrong = chances(step=1)
    return classes, wrong / (right + wrong)


def _usual_scale(logits: Tensor) -> float:
    """Return the factor that is expected to calibrate the logits: about 1, unless hardly a row is near a boundary.

    Wrong labels keep a classifier unsure of classes that lie far apart, and the likelihood alone cannot tell that from
    classes that overlap.
    """
    margins = -logits.topk(2).values.diff()
    gap = margins.quantile(0.005) / margins.median().clamp_min(1e-6)
    return 1 + 10 * float(gap) ** 2


def _partners(logits: Tensor, labels: Tensor) -> Tensor:
    """Return, for each class, the other class whose label its samples often get, or -1.

    A classifier's own mistakes lie near its boundaries and fall on several classes. So only the surer half of the rows
    that are predicted as a class count, and the partner must have most of the other labels among them.
    """
    confidences, predicted = F.log_softmax(logits, 1).max(1)
    partners = torch.full(logits.shape[1:], -1)
    for label in predicted.unique():
        own = confidences[predicted == label]
        given = labels[predicted == label][own >= own.median()]
        others = given[given != label]
        count, partner = others.bincount(minlength=1).max(0)
        if count >= max(_FEWEST_CONFUSED, _LEAST_CONFUSED * len(given), (len(others) + 1) / 2):
            partners[label] = partner
    return partners
