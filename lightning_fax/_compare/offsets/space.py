"""The rows that a search for offsets works on, and how well some offsets do on them.

All work on the N by K logits runs on their device. Offsets and counts are small, and stay on the
host: objectives need float64, which some devices lack, and a GPU's sums differ from run to run.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_fax._data.outputs import Outputs
from lightning_fax._data.tally import Entries, Tally
from lightning_fax._data.targets import Targets
from lightning_fax._scoring.ordering import rank_key_of
from lightning_fax._util.checks import UsageError
from lightning_fax.objectives._base import BoundObjective
from lightning_fax.objectives._checks import TOLERANCE

CHUNK = 2**22  # elements in a temporary
# The elements that all moves, or all steps, may touch. It bounds the time at thousands of classes.
WORK = 2 * 10**8
_COPIES = 8  # of a table, that a search and its caller hold at once


@dataclass(frozen=True, eq=False)
class SearchSpace:
    """An objective, and the rows on which offsets are chosen for it.

    Attributes:
        objective: The objective, which knows the number of rows.
        targets: The rows' labels. They have groups only if the objective reads them.
        logits: N by K, in full precision, on the device that searches.
        is_whole: Whether these are all the rows, and not a part that only tries a search out.
    """

    objective: BoundObjective
    targets: Targets
    logits: Tensor
    is_whole: bool = True

    @classmethod
    def of(
        cls, objective: BoundObjective, outputs: Outputs, device: torch.device | str = "cpu"
    ) -> "SearchSpace":
        objective.check_groups(outputs.targets.groups is not None)
        if len(outputs) == 0:
            raise UsageError(
                "There are no samples to choose offsets on. Check the validation data."
            )
        targets = outputs.targets if objective.needs_groups else outputs.targets.without_groups()
        # A search on some of the rows aims for the same margins as that on all of them.
        size = objective.facts.sample_size or len(outputs)
        objective = objective.with_facts(sample_size=size, in_search=True)
        assert outputs.logits is not None
        dtype = torch.promote_types(outputs.logits.dtype, torch.float32)
        logits = outputs.logits.detach().to(
            device_with_room(device, outputs.logits.numel()), dtype
        )
        if not logits.amax(1).isfinite().all():
            raise UsageError("The model gives NaN or infinite logits. Look for NaN in the inputs.")
        return cls(objective, targets, logits)

    @cached_property
    def cells(self) -> Tensor:
        # Autograd cannot keep an index that was made in inference mode, but it can keep a copy.
        return self.targets.cells.clone()

    @cached_property
    def support(self) -> Tensor:
        """Each cell's share of the rows, G by K."""
        shape = self.targets.shape
        return self.cells.bincount(minlength=math.prod(shape)).view(shape).double() / len(self)

    @cached_property
    def present_classes(self) -> list[int]:
        return self.targets.labels.unique().tolist()

    @property
    def movable_classes(self) -> list[int]:
        """The classes whose offsets are searched. With two classes, one offset is enough."""
        return [1] if self.size == 2 else self.present_classes

    @property
    def size(self) -> int:
        """The number of classes."""
        return self.logits.shape[1]

    @property
    def zeros(self) -> Tensor:
        return torch.zeros(self.size, dtype=self.logits.dtype)

    @property
    def tally_size(self) -> int:
        """The elements of the largest table in one tally."""
        return self.support.numel() * (self.size if self.objective.reads_matrices else 1)

    @property
    def chunk_rows(self) -> int:
        return max(1, CHUNK // self.size)

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, rows: Tensor) -> "SearchSpace":
        return SearchSpace(self.objective, self.targets[rows], self.logits[rows], is_whole=False)

    def shifted(self, offsets: Tensor) -> "SearchSpace":
        return replace(self, logits=self.logits + offsets.to(self.logits))

    def with_facts(self, **changes: bool) -> "SearchSpace":
        return replace(self, objective=self.objective.with_facts(**changes))

    def predict(self, offsets: Tensor) -> Tensor:
        offsets = offsets.to(self.logits)
        chunks = self.logits.split(self.chunk_rows)
        return torch.cat([highest(chunk + offsets) for chunk in chunks]).cpu()

    def tally(self, offsets: Tensor) -> Tally:
        shares = torch.full(self.cells.shape, 1 / len(self), dtype=torch.float64)
        entries = Entries(self.cells, self.predict(offsets), *self.targets.shape)
        return entries.tally(shares, self.objective.reads_matrices)

    def value(self, tally: Tally) -> Tensor:
        return _nan_last(self.objective.value(tally))

    def surrogate(self, tally: Tally) -> Tensor:
        return _nan_last(self.objective.surrogate(tally))

    def slack(self, tally: Tally) -> Tensor:
        """Return minus the violation, so that higher is better here too."""
        return _nan_last(-self.objective.violation(tally))

    def rank_key(self, offsets: Tensor, by_surrogate: bool = False) -> tuple[float, float]:
        """Return a key that is higher for better offsets, from the violation and the value or its surrogate."""
        tally = self.tally(offsets)
        merit = self.surrogate if by_surrogate else self.value
        return rank_key_of(-float(self.slack(tally)), float(merit(tally)))

    def meets_floors(self, offsets: Tensor) -> bool:
        if not self.objective.has_requirements:
            return True
        return bool(self.slack(self.tally(offsets)) > -TOLERANCE)


def device_with_room(device: torch.device | str, elements: int) -> torch.device:
    """Return the device if it has room for the work on a table of this size, and else the host."""
    device = torch.device(device)
    try:
        if device.type != "cpu":
            torch.empty(_COPIES * elements, device=device)
    except torch.OutOfMemoryError:
        return torch.device("cpu")
    return device


def highest(table: Tensor) -> Tensor:
    """Return the column of each row's highest value. On the host, NumPy is several times as fast."""
    return torch.from_numpy(table.numpy().argmax(1)) if table.is_cpu else table.argmax(1)


def leaders(table: Tensor, count: int) -> Tensor:
    """Return the columns of each row's highest values, in order, and overwrite the table.

    Unlike with ``topk``, ties go to the first column on every device. Columns that hold minus
    infinity can be returned twice.
    """
    columns = []
    for _ in range(count):
        columns.append(highest(table)[:, None])
        table.scatter_(1, columns[-1], -math.inf)
    return torch.cat(columns, 1)


def typical(margins: np.ndarray) -> float:
    """Return the median size of the margins that are finite and not zero."""
    sizes = np.abs(margins[np.isfinite(margins) & (margins != 0)])
    return float(np.median(sizes)) if len(sizes) else 1.0


def _nan_last(merits: Tensor) -> Tensor:
    """Rank a merit last if it is not finite, such as a user's precision where there are no predictions."""
    return merits.double().nan_to_num(-math.inf, -math.inf, -math.inf)
