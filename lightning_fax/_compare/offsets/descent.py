"""The coarse searches, which move all offsets at once: by a log loss, and by the gradient of a softened argmax."""

import contextlib
import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._compare.offsets.rows import WORK, Rows, typical
from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import UsageError
from lightning_fax.objectives._base import Objective
from lightning_fax.objectives._gradient import gradient_of

_RIVALS = 7  # the classes that a row's softened argmax may go to, besides its own
_STAGES, _STEPS = 5, 8  # of the gradient search; each stage picks the rivals anew
_HOT, _COLD, _RATE = 0.5, 0.04, 0.4  # in units of the typical margin
_ROUGH_STAGES, _WARM = 3, 0.2  # a rough search ends warmer, so that single rows do not steer it
_NEWTON_STEPS, _RIDGE = 10, 2.0  # of calibration
_STIFFNESS, _DUAL_RATE = (
    10.0,
    2.0,
)  # how a floor's excess raises its log multiplier: at once, and for good


def calibrate(rows: Rows) -> Tensor:
    """Return the offsets with the least balanced log loss, under a penalty on their departure from logit adjustment.

    Logit adjustment of any strength is free of the penalty. Last, none, half or all of the rows' own log prior is
    added, whichever has the highest value.
    """
    counts, trained = (
        rows.labels.bincount(minlength=rows.size).to(rows.logits),
        rows.objective._classes.train_counts,
    )
    present, weights = counts > 0, (counts[counts > 0].mean() / counts)[rows.labels]

    def centred(values: Tensor) -> Tensor:
        return (values - values[present].mean()) * present

    margin = typical(rows.logits.topk(2).values.diff().numpy())
    scale = margin / min(
        max(margin, 0.5), 5
    )  # brings logits that are far too timid or too sure into a usual range
    line = F.normalize(
        centred(rows.logits.new_tensor(trained or [1] * rows.size).clamp_min(1).log()),
        dim=0,
        eps=1e-3,
    )
    offsets = rows.zeros
    for _ in range(_NEWTON_STEPS):
        gradient, curvature = (
            _RIDGE * (offsets - line * (line @ offsets)) - counts[present].mean(),
            _RIDGE + rows.zeros,
        )
        for chunk in rows.chunks():
            shares = (
                torch.add(offsets, rows.logits[chunk], alpha=1 / scale)
                .softmax(1)
                .clamp_min_(1e-12)
            )
            gradient += weights[chunk] @ shares
            curvature += weights[chunk] @ (shares * (1 - shares))
        offsets = centred(offsets - (0.7 * gradient / curvature).clamp(-1, 1))
    candidates = [
        scale * (offsets + share * centred(counts.clamp_min(1).log())) for share in (0, 0.5, 1)
    ]
    return max(
        candidates, key=lambda candidate: float(rows.merit("__call__", rows.tally(candidate)))
    )


def descend(rows: Rows, rough: bool = False) -> tuple[Tensor, Tensor]:
    """Climb the surrogate of a softened argmax with Adam. Return the offsets, and the size of their last gradients.

    A rough search is shorter and smoother, and ignores the constraints.
    """
    size, total, labels, support = rows.size, len(rows.cells), rows.labels, rows.support()
    present, (offsets, mean, square) = (
        support.sum(0) > 0,
        torch.zeros(3, size, dtype=rows.logits.dtype),
    )
    stages, cooling = (_ROUGH_STAGES, _WARM / _HOT) if rough else (_STAGES, _COLD / _HOT)
    target = (
        (lambda tally: rows.objective._relaxed(tally)[0]) if rough else _Lagrangian(rows.objective)
    )
    steps = _STEPS * (2 if rows.objective._has_floors and not rough else 1)
    steps = max(1, min(steps, WORK // (stages * rows.tally_size)))
    for step in range(stages * steps):
        if step == 0 or (step % steps == 0 and size > _RIVALS + 1):
            classes, logits = _contenders(rows, labels, offsets)
            places = (
                rows.cells * size if rows.objective._reads_matrices else rows.cells - labels
            ) + classes
        if step == 0:
            scale = typical((logits[0] - logits[1]).numpy())
        progress = step / (stages * steps - 1)
        temperature = scale * _HOT * cooling**progress
        with torch.enable_grad():
            leaf = offsets.clone().requires_grad_()
            moved = logits + leaf.index_select(0, classes.view(-1)).view_as(logits)
            shares = (moved / temperature).softmax(0).double() / total
            table = shares.new_zeros(rows.tally_size).index_add(
                0, places.view(-1), shares.view(-1)
            )
            if rows.objective._reads_matrices:
                tally = Tally.of(table.view(-1, size, size), support)
            else:
                hits = torch.zeros_like(table).index_add(0, rows.cells, shares[0])
                tally = Tally(hits.view_as(support), support, table.view_as(support))
            gradient = None
            with contextlib.suppress(UsageError):  # for want of a gradient; the moves need none
                gradient = gradient_of(partial(target, tally), leaf)
        if gradient is None or not gradient.isfinite().all():
            break
        mean.lerp_(gradient, 1 / min(step + 1, 2.5))
        square.lerp_(gradient**2, 1 / min(step + 1, 5))
        offsets += scale * _RATE * cooling**progress * mean / (square.sqrt() + 1e-20)
        offsets = (offsets - offsets[present].mean()) * present
    return offsets, square


class _Lagrangian:
    """The surrogate, less each floor's excess times a multiplier that learns what the floor costs.

    SelMix's own penalty is far too stiff here: the search would overshoot a floor, and not find its way back.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective, self.log_multipliers = objective, torch.zeros(())

    def __call__(self, tally: Tally) -> Tensor:
        surrogate, excess = self.objective._relaxed(tally)
        push = excess.detach().clamp(-0.1, 0.1)
        self.log_multipliers = (self.log_multipliers + _DUAL_RATE * push).clamp_min(-3)
        return (
            surrogate
            - ((self.log_multipliers + _STIFFNESS * push).exp() * excess).sum() / tally.size
        )


def _contenders(rows: Rows, labels: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's own class and its strongest rivals, and their logits, with a column for each row."""
    rivals = [
        (rows.logits[chunk] + offsets)
        .clamp_min_(torch.finfo(offsets.dtype).min)
        .scatter_(1, labels[chunk, None], -math.inf)
        .topk(min(_RIVALS, rows.size - 1))
        .indices
        for chunk in rows.chunks()
    ]
    classes = torch.cat([labels[:, None], torch.cat(rivals)], 1)
    return classes.T.contiguous(), rows.logits.gather(1, classes).T.contiguous()
