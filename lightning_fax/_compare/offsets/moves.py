"""The exact search: one offset at a time, over the sorted margins."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lightning_fax._compare.offsets.space import CHUNK, WORK, SearchSpace, leaders, typical
from lightning_fax._data.tally import Tally
from lightning_fax.objectives._checks import TOLERANCE

_PASSES = 8  # over all classes
_SWEEP = 2**12  # elements in the tallies of one move, where that allows _LEAST_CUTS
_LEAST_CUTS = 24


class Moves:
    """Moves one offset at a time to its best place, by the true objective.

    To move class k, the rows are sorted by the offset from which k wins them. Cut c gives the first c rows to k, and
    each other row to its best other class, its rival. NumPy sorts and counts several times as fast as torch.

    Args:
        space: The objective and the rows.
        offsets: Where to start.
        smallest: Whether a move only lowers the violation, and stays as near to the start as it can.
    """

    def __init__(self, space: SearchSpace, offsets: Tensor, smallest: bool = False) -> None:
        self._space = space
        self._offsets = offsets.double().numpy().copy()
        self._anchor = offsets.tolist() if smallest else None

        # Each row's two highest classes, and their logits with the offsets added.
        self._leaders = np.empty((2, len(space)), np.int64)
        self._leads = np.empty((2, len(space)))
        self._rank(np.arange(len(space)))

        # A user's function may be slow, so it sees every cut only in the search on all rows.
        is_exact = space.size == 2 and (space.is_whole or not space.objective.reads_matrices)
        affordable = max(_LEAST_CUTS, _SWEEP // space.tally_size)
        self._most_cuts = len(space) + 1 if is_exact else affordable

        # Each merit decides among the cuts that tie on those before it.
        merits: list[Callable[[Tally], Tensor]] = [space.value]
        if space.objective.has_requirements:
            merits.insert(0, lambda tally: space.slack(tally).clamp_max(-TOLERANCE))
        if not space.objective.reads_matrices:
            merits.append(space.surrogate)
        merits.append(lambda tally: tally.hits.sum((1, 2)))
        self._merits = merits[:1] if smallest else merits

    def run(self, order: list[int]) -> Tensor:
        """Go round the classes in ``order`` until none has a better place, and return the offsets."""
        space = self._space
        affordable = WORK // (self._most_cuts * space.tally_size + 4 * len(space))
        turns = min(_PASSES * len(order), affordable + (space.size == 2))
        tries_all_cuts = self._most_cuts > len(space)
        settled = 0
        for turn in range(turns):
            has_moved = self._move(order[turn % len(order)])
            # A class that has moved is settled only if it could choose among all cuts.
            settled = int(tries_all_cuts) if has_moved else settled + 1
            if settled == len(order):
                break
        return torch.tensor(self._offsets, dtype=space.logits.dtype)

    def _rank(self, rows: np.ndarray) -> None:
        """Find the two highest classes of these rows."""
        space = self._space
        offsets = torch.from_numpy(self._offsets).to(space.logits.dtype).to(space.logits.device)
        # A logit of minus infinity must still rank above the one that is taken already.
        lowest = torch.finfo(offsets.dtype).min
        for part in np.array_split(rows, 1 + len(rows) * space.size // CHUNK):
            logits = space.logits[torch.from_numpy(part)]
            best = leaders((logits + offsets).clamp_min_(lowest), 2)
            classes = best.T.cpu().numpy()
            self._leaders[:, part] = classes
            self._leads[:, part] = logits.gather(1, best).T.cpu().numpy() + self._offsets[classes]

    def _move(self, k: int) -> bool:
        """Put class k's offset in its best gap between two rows. Return whether a prediction changed."""
        own = self._space.logits[:, k].cpu().double().numpy()
        leading = self._leaders[0] == k
        rivals = np.where(leading, self._leaders[1], self._leaders[0])
        to_beat = np.where(leading, self._leads[1], self._leads[0])
        # Class k wins a row when its offset is above the row's edge.
        edges = np.subtract(to_beat, own, out=np.full_like(own, np.inf), where=own > -np.inf)
        order = edges.argsort()
        below = np.append(-np.inf, edges[order])
        above = np.append(edges[order], np.inf)

        # Do not cut between rows that rounding could swap.
        sizes = np.nan_to_num(abs(own) + abs(edges), posinf=0)
        rounding = torch.finfo(self._space.logits.dtype).eps * sizes[order]
        cuts = np.flatnonzero(below + np.append(0, rounding) < above - np.append(rounding, 0))
        now = int(leading.sum())
        preferred = now if self._anchor is None else (edges < self._anchor[k]).sum()
        cut = self._best(k, order, rivals[order], _spread(cuts, now, self._most_cuts), preferred)

        low, high = below[cut], above[cut]
        if np.isfinite(low) and np.isfinite(high):
            self._offsets[k] = (low + high) / 2
        elif cut != now:
            beyond = typical(edges) / 10
            self._offsets[k] = low + beyond if np.isfinite(low) else high - beyond
        if self._space.size > 2:
            affected = (self._leaders == k).any(0) | (own + self._offsets[k] >= self._leads[1])
            self._rank(np.flatnonzero(affected))
        return cut != now

    def _best(
        self, k: int, order: np.ndarray, rivals: np.ndarray, cuts: np.ndarray, preferred: int
    ) -> int:
        """Return the cut that is best by the merits. Ties go to the one nearest the preferred cut."""
        cells = self._space.cells.numpy()[order]
        labels = self._space.targets.labels.numpy()[order]

        def best(tied: np.ndarray) -> int:
            tally = self._tallies(k, cells, labels, rivals, tied)
            for merit in self._merits:
                if len(tied) == 1:
                    break
                values = merit(tally)
                kept = values >= values.max() - 1e-12
                tied = tied[kept.numpy()]
                matrices = None if tally.matrices is None else tally.matrices[kept]
                tally = Tally(tally.hits[kept], tally.support, tally.predicted[kept], matrices)
            return int(tied[abs(tied - preferred).argmin()])

        parts = min(len(cuts), 1 + len(cuts) * self._space.tally_size // CHUNK)
        if parts > 1:
            cuts = np.array([best(part) for part in np.array_split(cuts, parts)])
        return best(cuts)

    def _tallies(
        self, k: int, cells: np.ndarray, labels: np.ndarray, rivals: np.ndarray, cuts: np.ndarray
    ) -> Tally:
        """Return each cut's tally: the one before it, with the rows between the two taken from their rivals."""
        space = self._space
        width = space.tally_size
        # For each row that some cut gives to k: where the table of the first such cut begins.
        starts = np.repeat(np.arange(len(cuts)) * width, np.diff(cuts, prepend=0))

        def by_cut(places: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
            taken = slice(len(starts))
            weights = None if weights is None else weights[taken]
            return np.bincount(starts + places[taken], weights, len(cuts) * width)

        def table(
            before: np.ndarray,
            after: np.ndarray,
            lost: np.ndarray | None = None,
            won: np.ndarray | None = None,
        ) -> Tensor:
            """Count each row at its place ``before`` k wins it or ``after``, with the weight ``lost`` or ``won``."""
            # With no rows, NumPy counts in integers even where there are weights.
            steps = np.subtract(by_cut(after, won), by_cut(before, lost), dtype=float)
            steps[:width] += np.bincount(before, lost, width)
            tables = steps.reshape(len(cuts), len(space.support), -1).cumsum(0)
            return torch.from_numpy(tables / len(space))

        if space.objective.reads_matrices:
            matrices = table(cells * space.size + rivals, cells * space.size + k)
            return Tally.of(matrices.unflatten(2, (space.size, space.size)), space.support)
        hits = table(cells, cells, rivals == labels, labels == k)
        first_of_group = cells - labels
        return Tally(hits, space.support, table(first_of_group + rivals, first_of_group + k))


def _spread(cuts: np.ndarray, now: int, most: int) -> np.ndarray:
    """Return about ``most`` of the cuts: all that are near the present one, and ever fewer further away."""
    if len(cuts) <= most:
        return cuts
    reach = np.arange(most // 2) + len(cuts) ** np.linspace(0, 1, most // 2) - 1
    places = cuts.searchsorted(now) + np.concatenate([-reach, reach]).round().astype(np.int64)
    return cuts[np.unique(places.clip(0, len(cuts) - 1))]
