"""Offsets: one number a class, added to the logits, and chosen for an objective."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_fax._core.checks import UsageError
from lightning_fax.objectives._base import TOLERANCE, Objective, Part, check_groups
from lightning_fax.objectives._gradient import Entries, gradient_of
from lightning_fax.objectives._tally import Tally

_FOLDS = 4
_CHUNK = 2**22  # elements in a temporary
_RIVALS = 7  # the classes that a row's softened argmax may go to, besides its own
_STAGES, _STEPS = 5, 8  # of the gradient search; each stage picks the rivals anew
_HOT, _COLD, _RATE = 0.5, 0.04, 0.4  # in units of the typical margin
_STIFFNESS, _DUAL_RATE = 10.0, 2.0  # how a floor's excess raises its log multiplier: at once, and for good
_PASSES = 8
_SWEEP = 2**12  # elements in the tallies of one move, where that allows _LEAST_CUTS
_LEAST_CUTS = 24
_WORK = 2 * 10**8  # elements that all moves, or all steps, may touch; bounds the time at thousands of classes


def search_offsets(objective: Objective, logits: Tensor, labels: Tensor, groups: Tensor | None = None) -> Tensor:
    """Return the K offsets with the least violation on these rows, and then the highest value.

    They are zeros unless they do better than zeros. With two classes, every threshold is tried, and the first offset
    is 0. With more, a gradient search is followed by moves of one offset at a time. A class with no rows is not moved.

    Args:
        objective: A bound objective.
        logits: N by K.
        labels: N class indices.
        groups: N group indices, or None.
    """
    with torch.inference_mode(False), torch.no_grad():
        return _search(_Rows.of(objective, logits, labels, groups))


def useful_offsets(objective: Objective, logits: Tensor, labels: Tensor, groups: Tensor | None = None) -> Tensor:
    """The same, but zeros unless a floor needs the offsets, or they gain on rows that their search did not see."""
    with torch.inference_mode(False), torch.no_grad():
        rows = _Rows.of(objective, logits, labels, groups)
        offsets = _search(rows)
        if not offsets.any():
            return offsets
        violation, value = rows.standing(rows.predict(0 * offsets))
        if rows.standing(rows.predict(offsets))[0] < violation - TOLERANCE:
            return offsets
        # The cross-fitted violation is left aside: for a floor that is just met, it is chance.
        predicted, folds = torch.empty_like(rows.cells), _folds(rows.cells)
        for held_out in (folds == fold for fold in range(min(_FOLDS, len(folds)))):
            predicted[held_out] = rows.some(held_out).predict(_search(rows.some(~held_out)))
        return offsets if rows.standing(predicted)[1] > value + TOLERANCE else torch.zeros_like(offsets)


@dataclass(frozen=True)
class _Rows:
    """What a search works on. Where the objective reads no groups, all rows are of one group."""

    objective: Objective
    logits: Tensor
    cells: Tensor
    groups: int
    whole: bool = True

    @classmethod
    def of(cls, objective: Objective, logits: Tensor, labels: Tensor, groups: Tensor | None) -> "_Rows":
        check_groups(objective, groups is not None)
        if len(logits) == 0:
            raise UsageError("There are no samples to choose offsets on. Check the validation data.")
        logits = logits.detach().cpu().to(torch.promote_types(logits.dtype, torch.float32))
        if not logits.amax(1).isfinite().all():
            raise UsageError("The model gives NaN or infinite logits. Look for NaN in the inputs.")
        cells, count = labels.cpu().long().clone(), 1
        if groups is not None and objective.needs_groups:
            cells += groups.cpu() * logits.shape[1]
            count = len(objective._classes.group_names or ()) or int(groups.max()) + 1
        return cls(objective.bind(sample_size=len(logits)), logits, cells, count)

    @property
    def size(self) -> int:
        return self.logits.shape[1]

    @property
    def tally_size(self) -> int:
        return self.groups * self.size ** (2 if self.objective._reads_matrices else 1)

    def support(self) -> Tensor:
        return self.cells.bincount(minlength=self.groups * self.size).view(self.groups, -1).double() / max(
            len(self.cells), 1
        )

    def some(self, chosen: Tensor) -> "_Rows":
        return replace(self, logits=self.logits[chosen], cells=self.cells[chosen], whole=False)

    def chunks(self) -> list[slice]:
        step = max(1, _CHUNK // self.size)
        return [slice(start, start + step) for start in range(0, len(self.cells), step)]

    def predict(self, offsets: Tensor) -> Tensor:
        return torch.cat([(self.logits[chunk] + offsets).max(1).indices for chunk in self.chunks()])

    def standing(self, predicted: Tensor) -> tuple[float, float]:
        """Return the violation and the value of these predictions."""
        shares = torch.full(predicted.shape, 1 / len(predicted), dtype=torch.float64)
        tally = Entries(self.cells, predicted, self.groups, self.size).tally(shares, self.objective._reads_matrices)
        return -float(self.merit("violation", tally)), float(self.merit("__call__", tally))

    def merit(self, part: Part, tally: Tally) -> Tensor:
        """Higher is better, and NaN, as of a user's precision with no predictions, is worst."""
        values = self.objective._on_tally(part, tally).double()
        return (-values if part == "violation" else values).nan_to_num(-math.inf, -math.inf, -math.inf)


def _search(rows: _Rows) -> Tensor:
    zeros = best = torch.zeros(rows.size, dtype=rows.logits.dtype)
    if rows.support().sum(0).count_nonzero() < 2:
        return zeros
    standing = rows.standing(rows.predict(zeros))
    starts = [(zeros, [1])] if rows.size == 2 else _starts(rows)
    for start, order in starts:
        found = _Moves(rows, start).run(order).to(zeros)
        violation, value = reached = rows.standing(rows.predict(found))
        if violation < standing[0] - TOLERANCE or (violation < standing[0] + TOLERANCE and value > standing[1] + 1e-12):
            best, standing = found, reached
        if best is not zeros and standing[0] < TOLERANCE:
            break
    return best


def _starts(rows: _Rows) -> list[tuple[Tensor, list[int]]]:
    """Return where to start moving offsets, each with the classes to move, the most promising first."""
    present = rows.support().sum(0) > 0
    start, urgency = _descend(rows, present)
    order = [k for k in urgency.argsort(descending=True, stable=True).tolist() if present[k]]
    return [(start, order), (0 * start, order)] if start.any() else [(start, order)]


def _descend(rows: _Rows, present: Tensor) -> tuple[Tensor, Tensor]:
    """Climb the surrogate of a softened argmax with Adam. Return the offsets, and the size of their last gradients."""
    size, total, labels, support = rows.size, len(rows.cells), rows.cells % rows.size, rows.support()
    offsets, mean, square = torch.zeros(3, size, dtype=rows.logits.dtype)
    lagrangian = _Lagrangian(rows.objective)
    steps = max(1, min(_STEPS * (1 + rows.objective._has_floors), _WORK // (_STAGES * rows.tally_size)))
    for step in range(_STAGES * steps):
        if step == 0 or (step % steps == 0 and size > _RIVALS + 1):
            classes, logits = _contenders(rows, labels, offsets)
            places = (rows.cells * size if rows.objective._reads_matrices else rows.cells - labels) + classes
        if step == 0:
            scale = _typical((logits[0] - logits[1]).numpy())
        progress = step / (_STAGES * steps - 1)
        temperature = scale * _HOT * (_COLD / _HOT) ** progress
        with torch.enable_grad():
            leaf = offsets.clone().requires_grad_()
            moved = logits + leaf.index_select(0, classes.view(-1)).view_as(logits)
            shares = (moved / temperature).softmax(0).double() / total
            table = shares.new_zeros(rows.tally_size).index_add(0, places.view(-1), shares.view(-1))
            if rows.objective._reads_matrices:
                tally = Tally.of(table.view(-1, size, size), support)
            else:
                hits = torch.zeros_like(table).index_add(0, rows.cells, shares[0])
                tally = Tally(hits.view_as(support), support, table.view_as(support))
            gradient = None
            with contextlib.suppress(UsageError):  # for want of a gradient; the moves need none
                gradient = gradient_of(partial(lagrangian, tally), leaf)
        if gradient is None or not gradient.isfinite().all():
            break
        mean.lerp_(gradient, 1 / min(step + 1, 2.5))
        square.lerp_(gradient**2, 1 / min(step + 1, 5))
        offsets += scale * _RATE * (_COLD / _HOT) ** progress * mean / (square.sqrt() + 1e-20)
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
        return surrogate - ((self.log_multipliers + _STIFFNESS * push).exp() * excess).sum() / tally.size


def _contenders(rows: _Rows, labels: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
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


def _typical(margins: np.ndarray) -> float:
    sizes = np.abs(margins[np.isfinite(margins) & (margins != 0)])
    return float(np.median(sizes)) if len(sizes) else 1.0


class _Moves:
    """Moves of one offset at a time, on the true objective. NumPy's sorts and counts are several times as fast."""

    def __init__(self, rows: _Rows, offsets: Tensor) -> None:
        self.rows, self.support, self.offsets = rows, rows.support(), offsets.double().numpy().copy()
        self.logits, self.cells = rows.logits.numpy(), rows.cells.numpy()
        self.labels = self.cells % rows.size
        self.leaders, self.leads = np.empty((2, len(self.cells)), np.int64), np.empty((2, len(self.cells)))
        self._rank(np.arange(len(self.cells)))
        exact = rows.size == 2 and (rows.whole or not rows.objective._reads_matrices)  # a user's function may be slow
        self.most_cuts = len(self.cells) + 1 if exact else max(_LEAST_CUTS, _SWEEP // rows.tally_size)

    def run(self, order: list[int]) -> Tensor:
        """Go round the classes until none has a better place."""
        affordable = _WORK // (self.most_cuts * self.rows.tally_size + 4 * len(self.cells))
        settled = 0
        for turn in range(min(_PASSES * len(order), affordable + (self.rows.size == 2))):
            settled = 1 if self._move(order[turn % len(order)]) else settled + 1
            if settled == len(order):
                break
        return torch.from_numpy(self.offsets)

    def _rank(self, chosen: np.ndarray) -> None:
        """Find these rows' two highest classes."""
        for part in np.array_split(chosen, 1 + len(chosen) * self.rows.size // _CHUNK):
            moved, each = np.maximum(self.logits[part] + self.offsets, -1e300), np.arange(len(part))
            for place in range(2):
                self.leaders[place, part] = best = moved.argmax(1)
                self.leads[place, part], moved[each, best] = moved[each, best], -np.inf

    def _move(self, k: int) -> bool:
        """Put class k's offset in its best gap between two rows. Return whether a prediction changed."""
        leading, own = self.leaders[0] == k, self.logits[:, k].astype(np.float64)
        rivals, to_beat = (np.where(leading, second, first) for first, second in (self.leaders, self.leads))
        edges = np.where(to_beat > -1e300, to_beat, -np.inf) - own  # k wins a row when its offset is above this
        order = edges.argsort()
        # Cut c gives the first c rows of the order to k. Rows that rounding could swap count as tied.
        rounding = (np.finfo(self.logits.dtype).eps * np.nan_to_num(abs(own) + abs(edges), posinf=0))[order]
        below, above = np.append(-np.inf, edges[order]), np.append(edges[order], np.inf)
        (cuts,) = (below + np.append(0, rounding) < above - np.append(rounding, 0)).nonzero()
        now = int(leading.sum())
        cut = self._best(k, order, rivals[order], _spread(cuts, now, self.most_cuts), now)
        low, high = below[cut], above[cut]
        if np.isfinite(low) and np.isfinite(high):
            self.offsets[k] = (low + high) / 2
        elif cut != now:
            self.offsets[k] = low + _typical(edges) / 10 if np.isfinite(low) else high - _typical(edges) / 10
        if self.rows.size > 2:
            self._rank(((self.leaders == k).any(0) | (own + self.offsets[k] >= self.leads[1])).nonzero()[0])
        return cut != now

    def _best(self, k: int, order: np.ndarray, rivals: np.ndarray, cuts: np.ndarray, now: int) -> int:
        """Rank by violation and value. Ties go to the surrogate, then to accuracy, and then to the nearest cut."""
        cells, labels, rows = self.cells[order], self.labels[order], self.rows
        merits: list[Callable[[Tally], Tensor]] = [lambda tally: rows.merit("__call__", tally)]
        if rows.objective._has_floors:
            merits.insert(0, lambda tally: rows.merit("violation", tally).clamp_max(-TOLERANCE))
        if not rows.objective._reads_matrices:
            merits.append(lambda tally: rows.merit("surrogate", tally))
        merits.append(lambda tally: tally.hits.sum((1, 2)))

        def best(among: np.ndarray) -> int:
            tied = among[_winners(self._tallies(k, cells, labels, rivals, among), merits)]
            return int(tied[abs(tied - now).argmin()])

        parts = np.array_split(cuts, min(len(cuts), 1 + len(cuts) * rows.tally_size // _CHUNK))
        return best(np.array([best(part) for part in parts]) if len(parts) > 1 else cuts)

    def _tallies(self, k: int, cells: np.ndarray, labels: np.ndarray, rivals: np.ndarray, cuts: np.ndarray) -> Tally:
        """Return each cut's tally: the one before it, with the rows between the two taken from their rivals."""
        size, width, (end,) = self.rows.size, self.rows.tally_size, cuts[-1:]
        first_cut = np.repeat(np.arange(len(cuts)) * width, np.diff(cuts, prepend=0))

        def table(before: np.ndarray, after: np.ndarray, *weights: np.ndarray) -> Tensor:
            lost, won = weights or (None, None)
            steps = np.bincount(first_cut + after[:end], None if won is None else won[:end], len(cuts) * width)
            steps -= np.bincount(first_cut + before[:end], None if lost is None else lost[:end], len(cuts) * width)
            steps[:width] += np.bincount(before, lost, width)
            return torch.from_numpy(steps.reshape(len(cuts), self.rows.groups, -1).cumsum(0) / len(cells))

        if self.rows.objective._reads_matrices:
            return Tally.of(table(cells * size + rivals, cells * size + k).unflatten(2, (size, size)), self.support)
        hits = table(cells, cells, rivals == labels, labels == k)
        return Tally(hits, self.support, table(cells - labels + rivals, cells - labels + k))


def _winners(tally: Tally, merits: list[Callable[[Tally], Tensor]]) -> np.ndarray:
    """Return the classifiers that are best by the first merit, among those by the second, and so on."""
    left = torch.arange(len(tally.hits))
    for merit in merits:
        if len(left) > 1:
            values = merit(tally)
            (kept,) = (values >= values.max() - 1e-12).nonzero().T
            left, matrices = left[kept], None if tally.matrices is None else tally.matrices[kept]
            tally = Tally(tally.hits[kept], tally.support, tally.predicted[kept], matrices)
    return left.numpy()


def _spread(cuts: np.ndarray, now: int, most: int) -> np.ndarray:
    """Return about ``most`` of the cuts: all that are near the present one, and ever fewer further away."""
    if len(cuts) <= most:
        return cuts
    reach = np.arange(most // 2) + len(cuts) ** np.linspace(0, 1, most // 2) - 1
    places = cuts.searchsorted(now) + np.concatenate([-reach, reach]).round().astype(np.int64)
    return cuts[np.unique(places.clip(0, len(cuts) - 1))]


def _folds(cells: Tensor) -> Tensor:
    """Deal each cell's rows out in turn, in an order that is random but always the same."""
    shuffled = torch.randperm(len(cells), generator=torch.Generator().manual_seed(0))
    return shuffled[cells[shuffled].argsort(stable=True)].argsort() % _FOLDS
