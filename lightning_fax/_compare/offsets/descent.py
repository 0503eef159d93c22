"""The coarse searches, which move all offsets at once: by a log loss, and by the gradient of a softened argmax."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._compare.offsets.space import WORK, SearchSpace, leaders, typical
from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import UsageError
from lightning_fax.objectives._gradient import gradient_of

# Calibration.
_NEWTON_STEPS = 10
_RIDGE = 2.0
_FAR = 5.0  # standard deviations of two classes' score, by which its mean may miss the threshold
_LEAST_LOGIT = -30  # below a row's highest; smaller odds would be denormal once squared, and slow

# The gradient search. Its temperatures and its rate are in units of the typical margin.
_RIVALS = 7  # the classes that a row's softened argmax may go to, besides its own
_STAGES = 5  # each picks the rivals anew
_ROUGH_STAGES = 3
_STEPS = 8  # of a stage
_HOT = 0.5
_COLD = 0.04
_WARM = 0.2  # a rough search ends here, so that single rows do not steer it
_RATE = 0.4
# How a constraint's excess raises the log of its multiplier: for this step, and for good.
_STIFFNESS = 10.0
_DUAL_RATE = 2.0


def calibrate(space: SearchSpace) -> Tensor:
    """Return the offsets with the least balanced log loss, under a penalty on their departure from logit adjustment.

    Logit adjustment of any strength is free of the penalty. Last, none, half or all of the rows' own log prior is
    added, whichever has the highest value.
    """
    logits = space.logits
    # The steps below are small, so they would not reach a threshold that lies far from all rows.
    if space.size == 2:
        scores = logits.diff()
        centre = float(scores.mean())
        if abs(centre) > _FAR * float(scores.std()) > 0:
            shift = space.zeros.new_tensor([0.0, -centre])
            return calibrate(space.shifted(shift)) + shift

    counts = space.targets.labels.bincount(minlength=space.size).to(logits.dtype)
    present = counts > 0
    class_weight = counts[present].mean()
    row_weights = (class_weight / counts)[space.targets.labels].to(logits)

    def centred(values: Tensor) -> Tensor:
        return (values - values[present].mean()) * present

    # The scale brings logits that are far too timid or too sure into a usual range.
    highest_two = logits.gather(1, leaders(logits.clamp_min(torch.finfo(logits.dtype).min), 2))
    margin = typical(highest_two.diff().cpu().numpy())
    scale = margin / min(max(margin, 0.5), 5)
    train_counts = counts.new_tensor(space.objective.facts.train_counts or [1] * space.size)
    adjustment = F.normalize(centred(train_counts.clamp_min(1).log()), dim=0, eps=1e-3)

    # A row's softmax is its odds times a factor for each class, over their sum. So the
    # exponentials are taken once, and each step needs only products with vectors.
    odds = (logits - highest_two[:, :1]).div_(scale).clamp_min_(_LEAST_LOGIT).exp_()
    squared_odds = odds.square()
    offsets = space.zeros
    for _ in range(_NEWTON_STEPS):
        factors = offsets.exp().to(logits)
        sums = odds @ factors
        shares = ((row_weights / sums) @ odds * factors).cpu()
        squared_shares = ((row_weights / sums**2) @ squared_odds * factors**2).cpu()
        departure = offsets - adjustment * (adjustment @ offsets)
        gradient = _RIDGE * departure - class_weight + shares
        curvature = _RIDGE + shares - squared_shares
        offsets = centred(offsets - (0.7 * gradient / curvature).clamp(-1, 1))

    log_prior = centred(counts.clamp_min(1).log())
    candidates = [scale * (offsets + share * log_prior) for share in (0, 0.5, 1)]
    return max(candidates, key=lambda candidate: float(space.value(space.tally(candidate))))


def descend(space: SearchSpace, rough: bool = False) -> tuple[Tensor, Tensor]:
    """Climb the surrogate of a softened argmax with Adam. Return the offsets, and the size of their last gradients.

    A rough search is shorter and smoother, and ignores the constraints.
    """
    stages = _ROUGH_STAGES if rough else _STAGES
    cooling = (_WARM if rough else _COLD) / _HOT
    steps = 2 * _STEPS if space.objective.has_requirements and not rough else _STEPS
    steps = max(1, min(steps, WORK // (stages * space.tally_size)))
    present = space.support.sum(0) > 0
    offsets, mean, square = space.zeros.repeat(3, 1)
    if rough:
        space = space.with_facts(with_margins=False)  # they are slow, and would not be used
    softened = _SoftenedObjective(space, with_constraints=not rough)
    scale = typical((softened.logits[0] - softened.logits[1]).numpy())
    for step in range(stages * steps):
        if step and step % steps == 0 and space.size > _RIVALS + 1:
            softened.pick_rivals(offsets)
        cooled = cooling ** (step / (stages * steps - 1))
        try:
            gradient = gradient_of(partial(softened.at, scale * _HOT * cooled), offsets)
        except UsageError:  # a user's function has no gradient, and the moves need none
            break
        if gradient is None or not gradient.isfinite().all():
            break
        mean.lerp_(gradient, 1 / min(step + 1, 2.5))
        square.lerp_(gradient**2, 1 / min(step + 1, 5))
        offsets = offsets + scale * _RATE * cooled * mean / (square.sqrt() + 1e-20)
        offsets = (offsets - offsets[present].mean()) * present
    return offsets, square


class _SoftenedObjective:
    """The objective's surrogate, where a softmax shares each row's prediction among its class and its rivals.

    Each constraint's excess is subtracted, times a Lagrange multiplier that learns what the constraint costs. SelMix's
    own penalty is far too stiff here: the search would overshoot a floor, and not find its way back.
    """

    def __init__(self, space: SearchSpace, with_constraints: bool) -> None:
        self._space = space
        self._with_constraints = with_constraints
        self._log_multipliers = torch.zeros(())
        self.pick_rivals(space.zeros)

    def pick_rivals(self, offsets: Tensor) -> None:
        """Keep a column for each row, with its own class first and then its strongest rivals under ``offsets``."""
        space = self._space
        labels = space.targets.labels[:, None]
        offsets = offsets.to(space.logits)
        own_classes = labels.to(offsets.device)
        rivals = []
        chunks = space.logits.split(space.chunk_rows), own_classes.split(space.chunk_rows)
        for rows, own in zip(*chunks, strict=True):
            moved = (rows + offsets).clamp_min_(torch.finfo(offsets.dtype).min)
            rivals.append(leaders(moved.scatter_(1, own, -math.inf), min(_RIVALS, space.size - 1)))
        classes = torch.cat([own_classes, torch.cat(rivals)], 1)
        self.logits = space.logits.gather(1, classes).T.contiguous().cpu()
        classes = classes.cpu()
        self._classes = classes.T.flatten()
        # Where each prediction is counted: in its cell's row of the matrix, or else in its group.
        reads_matrices = space.objective.reads_matrices
        firsts = space.cells * space.size if reads_matrices else space.cells - labels[:, 0]
        self._places = (firsts + classes.T).flatten()

    def at(self, temperature: float, offsets: Tensor) -> Tensor:
        """Return the value to climb, and update the multipliers."""
        space = self._space
        support = space.support
        moved = self.logits + offsets.index_select(0, self._classes).view_as(self.logits)
        shares = (moved / temperature).softmax(0).double() / len(space)
        table = shares.new_zeros(space.tally_size).index_add(0, self._places, shares.view(-1))
        if space.objective.reads_matrices:
            tally = Tally.of(table.view(-1, space.size, space.size), support)
        else:
            hits = torch.zeros_like(table).index_add(0, space.cells, shares[0])
            tally = Tally(hits.view_as(support), support, table.view_as(support))

        surrogate, excess = space.objective.relaxed(tally)
        if not self._with_constraints:
            return surrogate
        push = excess.detach().clamp(-0.1, 0.1)
        self._log_multipliers = (self._log_multipliers + _DUAL_RATE * push).clamp_min(-3)
        multipliers = (self._log_multipliers + _STIFFNESS * push).exp()
        return surrogate - (multipliers * excess).sum() / space.size
