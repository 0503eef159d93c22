"""The logits that a search works on, and how well some offsets do on them."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._scoring.ordering import rank_key_of
from lightning_fax._util.checks import UsageError
from lightning_fax.objectives._base import TOLERANCE, Objective, Part, check_groups
from lightning_fax.objectives._gradient import Entries

CHUNK = 2**22  # elements in a temporary
WORK = (
    2 * 10**8
)  # elements that all moves, or all steps, may touch; bounds the time at thousands of classes


@dataclass(frozen=True)
class Rows:
    """What a search works on. Where the objective reads no groups, all rows are of one group."""

    objective: Objective
    logits: Tensor
    cells: Tensor
    groups: int
    whole: bool = True

    @classmethod
    def of(
        cls, objective: Objective, logits: Tensor, labels: Tensor, groups: Tensor | None
    ) -> "Rows":
        check_groups(objective, groups is not None)
        if len(logits) == 0:
            raise UsageError(
                "There are no samples to choose offsets on. Check the validation data."
            )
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
    def labels(self) -> Tensor:
        return self.cells % self.size

    @property
    def zeros(self) -> Tensor:
        return self.logits.new_zeros(self.size)

    @property
    def present_classes(self) -> list[int]:
        return self.labels.unique().tolist()

    @property
    def movable_classes(self) -> list[int]:
        """With two classes, one offset is enough."""
        return [1] if self.size == 2 else self.present_classes

    @property
    def tally_size(self) -> int:
        return self.groups * self.size ** (2 if self.objective._reads_matrices else 1)

    def support(self) -> Tensor:
        """Return each cell's share of the rows, G by K."""
        return self.cells.bincount(minlength=self.groups * self.size).view(
            self.groups, -1
        ).double() / len(self.cells)

    def some(self, chosen: Tensor) -> "Rows":
        return replace(self, logits=self.logits[chosen], cells=self.cells[chosen], whole=False)

    def shifted(self, offsets: Tensor) -> "Rows":
        return replace(self, logits=self.logits + offsets)

    def chunks(self) -> list[slice]:
        step = max(1, CHUNK // self.size)
        return [slice(start, start + step) for start in range(0, len(self.cells), step)]

    def predict(self, offsets: Tensor) -> Tensor:
        return torch.cat(
            [(self.logits[chunk] + offsets).max(1).indices for chunk in self.chunks()]
        )

    def tally(self, offsets: Tensor) -> Tally:
        shares = torch.full(self.cells.shape, 1 / len(self.cells), dtype=torch.float64)
        entries = Entries(self.cells, self.predict(offsets), self.groups, self.size)
        return entries.tally(shares, self.objective._reads_matrices)

    def rank_key(self, offsets: Tensor, part: Part = "__call__") -> tuple[float, float]:
        """Return a key that is higher for better offsets, from the violation and the value or its surrogate."""
        tally = self.tally(offsets)
        return rank_key_of(-float(self.merit("violation", tally)), float(self.merit(part, tally)))

    def meets_floors(self, offsets: Tensor) -> bool:
        return not self.objective._has_floors or bool(
            self.merit("violation", self.tally(offsets)) > -TOLERANCE
        )

    def merit(self, part: Part, tally: Tally) -> Tensor:
        """Higher is better, and NaN, as of a user's precision with no predictions, is worst."""
        values = self.objective._on_tally(part, tally).double()
        return (-values if part == "violation" else values).nan_to_num(
            -math.inf, -math.inf, -math.inf
        )


def typical(margins: np.ndarray) -> float:
    """Return the median size of the margins that are finite and not zero."""
    sizes = np.abs(margins[np.isfinite(margins) & (margins != 0)])
    return float(np.median(sizes)) if len(sizes) else 1.0
