"""Finding labels that are probably wrong, with a linear head that never saw the row it judges."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._compare.logistic import Rows, Solver
from lightning_fax._data.folds import FOLDS, dealing_order
from lightning_fax._model.head import HeadWeights

FEWEST_ROWS = 40
_PENALTIES = (300.0, 30.0, 3.0)
_LIKELY_WRONG = 0.5
_FITTED_VALUES = 2_000_000  # rows times classes, beyond which the share of wrong labels is fitted to some rows only


class Doubts(NamedTuple):
    """The suspect rows, likeliest first, each with its suggested class and the probabilities of both classes."""

    rows: Tensor
    suggested: Tensor
    given_probability: Tensor
    suggested_probability: Tensor


def find_wrong_labels(
    features: Tensor, labels: Tensor, num_classes: int, units: Tensor | None = None
) -> Doubts:
    """Fit heads out of fold, estimate which labels are wrong, and do both once more with less weight on those."""
    like = HeadWeights(
        features.new_zeros(num_classes, features.shape[1]),
        features.new_zeros(num_classes),
        features.dtype,
    )
    solver, folds = Solver(like, features), dealing_order(labels, units) % FOLDS
    heads: dict[int, HeadWeights] = {}
    weights, logits = torch.ones(len(labels)), features.new_zeros(len(labels), num_classes)

    def fitted(fold: int, penalty: float, start: HeadWeights | None) -> HeadWeights:
        rows = folds != fold
        return solver.fit([Rows(features[rows], labels[rows], weights[rows])], penalty, start)

    tried: dict[float, HeadWeights] = {}
    for penalty in _PENALTIES:
        tried[penalty] = fitted(0, penalty, next(reversed(tried.values()), None))
    held_out = features[folds == 0], labels[folds == 0]
    penalty = min(
        tried,
        key=lambda each: float(F.cross_entropy(tried[each].logits(held_out[0]), held_out[1])),
    )
    for _ in range(2):
        for fold in folds.unique().tolist():
            heads[fold] = fitted(fold, penalty, heads.get(fold))
            logits[folds == fold] = heads[fold].logits(features[folds == fold])
        probabilities, chance_wrong = _with_noise_model(logits.float(), labels)
        weights = (1 - chance_wrong).clamp_min(0.01)
    best, suggested = probabilities.max(1)
    given = probabilities.gather(1, labels[:, None])[:, 0]
    (rows,) = ((chance_wrong > _LIKELY_WRONG) & (suggested != labels)).nonzero().T
    rows = rows[
        (chance_wrong[rows].double() - 1e-3 * given[rows].double().log1p()).argsort(
            descending=True
        )
    ]
    return Doubts(rows, suggested[rows], given[rows], best[rows])


def find_wrong_flags(
    features: Tensor, flags: Tensor, units: Tensor | None = None
) -> tuple[Doubts, Tensor]:
    """Do the same for several labels a sample, each as two classes. Also return the class that each row was given.

    Of L labels, having label k is class k, and lacking it is class L + k.
    """
    size, signed = flags.shape[1], (flags == 1).float() - (flags == 0).float()
    like = HeadWeights(
        features.new_zeros(size, features.shape[1]), features.new_zeros(size), features.dtype
    )
    solver, folds = Solver(like, features), dealing_order((flags == 1).sum(1), units) % FOLDS
    heads: dict[int, HeadWeights] = {}
    tried = []
    for penalty in _PENALTIES:
        logits = features.new_zeros(flags.shape)
        for fold in folds.unique().tolist():
            heads[fold] = solver.fit(
                [Rows(features, signed, (folds != fold).float())], penalty, heads.get(fold)
            )
            logits[folds == fold] = heads[fold].logits(features[folds == fold])
        tried.append(logits)
    logits, found = min(tried, key=lambda each: float(F.softplus(-signed * each).sum())), []
    for label in (flags >= 0).any(0).nonzero()[:, 0].tolist():
        (known,) = (flags[:, label] >= 0).nonzero().T
        given = flags[known, label].long()
        probabilities, chance_wrong = _with_noise_model(
            F.pad(logits[known, label, None].float(), (1, 0)), given
        )
        believed = probabilities.gather(1, given[:, None])[:, 0]
        columns = known, label + size * given, believed, chance_wrong
        found.append(
            [column[(chance_wrong > _LIKELY_WRONG) & (believed < 0.5)] for column in columns]
        )
    rows, suggested, believed, chance_wrong = map(torch.cat, zip(*found, strict=True))
    order = chance_wrong.argsort(descending=True)
    doubts = Doubts(rows[order], suggested[order], believed[order], 1 - believed[order])
    return doubts, (doubts.suggested + size) % (2 * size)


def _with_noise_model(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's probabilities of its true class, and the probability that its label is wrong.

    A label is taken to be either drawn from the head's calibrated probabilities, or a slip that has nothing to do with
    the sample. The calibration, the share of slips and their classes are fitted by maximum likelihood. So a model that
    is merely unsure casts no doubt on any label.
    """
    num_classes = logits.shape[1]
    scale, offsets, slips = (
        torch.zeros(size, requires_grad=True) for size in (1, num_classes, num_classes)
    )
    slip_odds = torch.tensor(-3.0, requires_grad=True)

    def log_chances(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        classes = (logits[rows] * scale.exp() + offsets).log_softmax(1)
        drawn = F.logsigmoid(-slip_odds) + classes.gather(1, labels[rows, None])[:, 0]
        return classes, drawn, F.logsigmoid(slip_odds) + slips.log_softmax(0)[labels[rows]]

    def loss() -> Tensor:
        optimizer.zero_grad()
        _, drawn, slipped = log_chances(slice(None, None, 1 + logits.numel() // _FITTED_VALUES))
        priors = sum(part.square().sum() for part in (scale, offsets, slips, (slip_odds + 4) / 2))
        value = (priors - torch.logaddexp(drawn, slipped).sum()) / len(drawn)
        value.backward()
        return value

    optimizer = torch.optim.LBFGS(
        [scale, offsets, slips, slip_odds], max_iter=40, line_search_fn="strong_wolfe"
    )
    with torch.enable_grad():
        optimizer.step(loss)
    with torch.no_grad():
        classes, drawn, slipped = log_chances(slice(None))
        slipped_to_other = 1 - classes.gather(1, labels[:, None])[:, 0].exp()
        return classes.exp(), (slipped - drawn).sigmoid() * slipped_to_other
