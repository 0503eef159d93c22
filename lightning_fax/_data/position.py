"""Where a run stands."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Position:
    """The next training batch, as an epoch and an index within it."""

    epoch: int = 0
    batch: int = 0

    def first_batch(self, epoch: int) -> int:
        """Return the index at which ``epoch`` starts. It is above 0 only in an epoch that is resumed halfway."""
        return self.batch if epoch == self.epoch else 0
