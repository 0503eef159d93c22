"""The exact search: one offset at a time, over the sorted margins."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lightning_fax._compare.offsets.rows import CHUNK, WORK, Rows, typical
from lightning_fax._data.tally import Tally
from lightning_fax.objectives._base import TOLERANCE

_PASSES = 8
_SWEEP = 2**12  # elements in the tallies of one move, where that allows _LEAST_CUTS
_LEAST_CUTS = 24


class Moves:
    """Moves of one offset at a time, on the true objective. NumPy's sorts and counts are several times as fast.

    With ``smallest``, a move only lowers the violation, and stays as near to the first offsets as it can.
    """

    def __init__(self, rows: Rows, offsets: Tensor, smallest: bool = False) -> None:
        self.anchor = offsets.tolist() if smallest else None
        self.rows, self.support, self.offsets = (
            rows,
            rows.support(),
            offsets.double().numpy().copy(),
        )
        self.logits, self.cells = rows.logits.numpy(), rows.cells.numpy()
        self.labels = self.cells % rows.size
        self.leaders, self.leads = (
            np.empty((2, len(self.cells)), np.int64),
            np.empty((2, len(self.cells))),
        )
        self._rank(np.arange(len(self.cells)))
        exact = rows.size == 2 and (
            rows.whole or not rows.objective._reads_matrices
        )  # a user's function may be slow
        self.most_cuts = (
            len(self.cells) + 1 if exact else max(_LEAST_CUTS, _SWEEP // rows.tally_size)
        )

    def run(self, order: list[int]) -> Tensor:
        """Go round the classes until none has a better place."""
        affordable = WORK // (self.most_cuts * self.rows.tally_size + 4 * len(self.cells))
        settled, tries_all = 0, self.most_cuts > len(self.cells)
        for turn in range(min(_PASSES * len(order), affordable + (self.rows.size == 2))):
            settled = tries_all if self._move(order[turn % len(order)]) else settled + 1
            if settled == len(order):
                break
        return torch.tensor(self.offsets, dtype=self.rows.logits.dtype)

    def _rank(self, chosen: np.ndarray) -> None:
        """Find these rows' two highest classes."""
        for part in np.array_split(chosen, 1 + len(chosen) * self.rows.size // CHUNK):
            moved, each = (
                np.maximum(self.logits[part] + self.offsets, -1e300),
                np.arange(len(part)),
            )
            for place in range(2):
                self.leaders[place, part] = best = moved.argmax(1)
                self.leads[place, part], moved[each, best] = moved[each, best], -np.inf

    def _move(self, k: int) -> bool:
        """Put class k's offset in its best gap between two rows. Return whether a prediction changed."""
        leading, own = self.leaders[0] == k, self.logits[:, k].astype(np.float64)
        rivals, to_beat = (
            np.where(leading, second, first) for first, second in (self.leaders, self.leads)
        )
        edges = np.full_like(own, np.inf)  # k wins a row when its offset is above this
        np.subtract(
            np.where(to_beat > -1e300, to_beat, -np.inf), own, out=edges, where=own > -np.inf
        )
        order = edges.argsort()
        # Cut c gives the first c rows of the order to k. Rows that rounding could swap count as tied.
        rounding = (
            np.finfo(self.logits.dtype).eps * np.nan_to_num(abs(own) + abs(edges), posinf=0)
        )[order]
        below, above = np.append(-np.inf, edges[order]), np.append(edges[order], np.inf)
        (cuts,) = (below + np.append(0, rounding) < above - np.append(rounding, 0)).nonzero()
        now = int(leading.sum())
        preferred = now if self.anchor is None else int((edges < self.anchor[k]).sum())
        cut = self._best(k, order, rivals[order], _spread(cuts, now, self.most_cuts), preferred)
        low, high = below[cut], above[cut]
        if np.isfinite(low) and np.isfinite(high):
            self.offsets[k] = (low + high) / 2
        elif cut != now:
            self.offsets[k] = (
                low + typical(edges) / 10 if np.isfinite(low) else high - typical(edges) / 10
            )
        if self.rows.size > 2:
            self._rank(
                ((self.leaders == k).any(0) | (own + self.offsets[k] >= self.leads[1])).nonzero()[
                    0
                ]
            )
        return cut != now

    def _best(
        self, k: int, order: np.ndarray, rivals: np.ndarray, cuts: np.ndarray, preferred: int
    ) -> int:
        """Rank by violation and value. Ties go to the surrogate, then to accuracy, and then to the preferred cut."""
        cells, labels, rows = self.cells[order], self.labels[order], self.rows
        merits: list[Callable[[Tally], Tensor]] = [lambda tally: rows.merit("__call__", tally)]
        if rows.objective._has_floors:
            merits.insert(0, lambda tally: rows.merit("violation", tally).clamp_max(-TOLERANCE))
        if not rows.objective._reads_matrices:
            merits.append(lambda tally: rows.merit("surrogate", tally))
        merits.append(lambda tally: tally.hits.sum((1, 2)))
        merits = merits if self.anchor is None else merits[:1]

        def best(among: np.ndarray) -> int:
            tied = among[_winners(self._tallies(k, cells, labels, rivals, among), merits)]
            return int(tied[abs(tied - preferred).argmin()])

        parts = np.array_split(cuts, min(len(cuts), 1 + len(cuts) * rows.tally_size // CHUNK))
        return best(np.array([best(part) for part in parts]) if len(parts) > 1 else cuts)

    def _tallies(
        self, k: int, cells: np.ndarray, labels: np.ndarray, rivals: np.ndarray, cuts: np.ndarray
    ) -> Tally:
        """Return each cut's tally: the one before it, with the rows between the two taken from their rivals."""
        size, width, (end,) = self.rows.size, self.rows.tally_size, cuts[-1:]
        first_cut = np.repeat(np.arange(len(cuts)) * width, np.diff(cuts, prepend=0))

        def table(before: np.ndarray, after: np.ndarray, *weights: np.ndarray) -> Tensor:
            lost, won = weights or (None, None)
            steps = np.bincount(
                first_cut + after[:end], None if won is None else won[:end], len(cuts) * width
            )
            steps = steps.astype(
                float
            )  # with no rows, NumPy counts in integers even where there are weights
            steps -= np.bincount(
                first_cut + before[:end], None if lost is None else lost[:end], len(cuts) * width
            )
            steps[:width] += np.bincount(before, lost, width)
            return torch.from_numpy(
                steps.reshape(len(cuts), self.rows.groups, -1).cumsum(0) / len(cells)
            )

        if self.rows.objective._reads_matrices:
            return Tally.of(
                table(cells * size + rivals, cells * size + k).unflatten(2, (size, size)),
                self.support,
            )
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
