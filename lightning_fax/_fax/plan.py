"""What AlphaScheduler hands to the wrapper: alpha and the random draws, as pure functions of the run's progress."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from lightning_fax._data.position import Position
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError


@dataclass(frozen=True)
class AlphaPlan:
    schedule: Callable[[float], float]
    duration: float
    by_step: bool
    seed: int
    start: Position

    def progress(self, epoch: int, step: int) -> float:
        return min(1.0, (step if self.by_step else epoch) / self.duration)

    def alpha(self, epoch: int, step: int) -> float:
        return alpha_at(self.schedule, self.progress(epoch, step))

    def generator(
        self, epoch: int, batch: int, rank: int, purpose: str = "fax"
    ) -> torch.Generator:
        return draws.generator(self.seed, epoch, batch, rank, purpose)


def alpha_at(schedule: Callable[[float], float], progress: float) -> float:
    value = schedule(progress)
    if not hasattr(value, "__float__") or not 0 <= float(value) <= 1:
        raise UsageError(
            f"The schedule gives alpha = {value!r} at progress {progress:g}. Keep it within [0, 1]."
        )
    return float(value)
