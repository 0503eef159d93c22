"""The logits that a search works on, and how well some offsets do on them."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_fax._core.checks import UsageError
from lightning_fax.objectives._base import Objective, Part, check_groups
from lightning_fax.objectives._gradient import Entries
from lightning_fax.objectives._tally import Tally

CHUNK = 2**22  # elements in a temporary
WORK = 2 * 10**8  # elements that all moves, or all steps, may touch; bounds the time at thousands of classes


@dataclass(frozen=True)
class Rows:
    """What a search works on. Where the objective reads no groups, all rows are of one group."""

    objective: Objective
    logits: Tensor
    cells: Tensor
    groups: int
    whole: bool = True

    @classmethod
    def of(cls, objective: Objective, logits: Tensor, labels: Tensor, groups: Tensor | None) -> "Rows":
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

    def some(self, chosen: Tensor) -> "Rows":
        return replace(self, logits=self.logits[chosen], cells=self.cells[chosen], whole=False)

    def chunks(self) -> list[slice]:
        step = max(1, CHUNK // self.size)
        return [slice(start, start + step) for start in range(0, len(self.cells), step)]

    def predict(self, offsets: Tensor) -> Tensor:
        return torch.cat([(self.logits[chunk] + offsets).max(1).indices for chunk in self.chunks()])

    def rank_key(self, predicted: Tensor) -> tuple[float, float]:
        """Return the violation and the value of these predictions."""
        shares = torch.full(predicted.shape, 1 / len(predicted), dtype=torch.float64)
        tally = Entries(self.cells, predicted, self.groups, self.size).tally(shares, self.objective._reads_matrices)
        return -float(self.merit("violation", tally)), float(self.merit("__call__", tally))

    def merit(self, part: Part, tally: Tally) -> Tensor:
        """Higher is better, and NaN, as of a user's precision with no predictions, is worst."""
        values = self.objective._on_tally(part, tally).double()
        return (-values if part == "violation" else values).nan_to_num(-math.inf, -math.inf, -math.inf)


def typical(margins: np.ndarray) -> float:
    sizes = np.abs(margins[np.isfinite(margins) & (margins != 0)])
    return float(np.median(sizes)) if len(sizes) else 1.0
