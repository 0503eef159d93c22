"""Alpha and the random draws as pure functions of a run's progress. The callback hands this plan to the wrapper."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from lightning.pytorch import Trainer

from lightning_fax._data.position import Position
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError

_CHECKED_POINTS = 1000

Schedule = Callable[[float], float]


@dataclass(frozen=True)
class AlphaPlan:
    """A schedule, spread over a run.

    Attributes:
        schedule: The function from progress to alpha.
        by_step: Whether progress counts optimiser steps, and not epochs.
        duration: How many of those the schedule takes. It is infinite until the run's length is known.
        seed: Seeds every draw.
        start: The first batch of this fit, which is a later one after a resume.
    """

    schedule: Schedule
    by_step: bool
    duration: float = math.inf
    seed: int = 0
    start: Position = Position()  # noqa: RUF009

    def progress(self, epoch: int, step: int) -> float:
        return min(1.0, (step if self.by_step else epoch) / self.duration)

    def alpha(self, epoch: int, step: int) -> float:
        return alpha_at(self.schedule, self.progress(epoch, step))

    def generator(self, trainer: Trainer, batch: int, purpose: str = "fax") -> torch.Generator:
        """Return this process's generator for a batch of the current epoch."""
        epoch = trainer.current_epoch
        return draws.generator(self.seed, epoch, batch, trainer.global_rank, purpose)


def alpha_at(schedule: Schedule, progress: float) -> float:
    value = schedule(progress)
    if not hasattr(value, "__float__") or not 0 <= float(value) <= 1:
        raise UsageError(
            f"The schedule gives alpha = {value!r} at progress {progress:g}. Keep it within "
            "[0, 1]."
        )
    return float(value)


def check_schedule(schedule: Schedule) -> None:
    """Refuse, before any training, a schedule that is no function or leaves [0, 1]."""
    if isinstance(schedule, type) or not callable(schedule):
        raise UsageError(
            "`schedule` must be a function or an instance, such as `Linear()`, but is "
            f"{schedule!r}."
        )
    for point in range(_CHECKED_POINTS + 1):
        alpha_at(schedule, point / _CHECKED_POINTS)


def shows_focus(schedule: Schedule, strategy: str) -> bool:
    """Return whether a run differs from plain training, which is an alpha of 1 throughout with no swapping."""
    points = range(_CHECKED_POINTS + 1)
    return strategy == "swap" or any(schedule(point / _CHECKED_POINTS) < 1 for point in points)


def run_length(trainer: Trainer, by_step: bool) -> float:
    """Return the run's length in steps or in epochs, or infinity where it is not known."""
    epochs = (
        math.inf if trainer.max_epochs is None or trainer.max_epochs < 0 else trainer.max_epochs
    )
    steps = math.inf if trainer.max_steps < 0 else trainer.max_steps
    if math.isinf(trainer.num_training_batches):
        return steps if by_step else epochs
    steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    if by_step:
        return min(steps, epochs * steps_per_epoch)
    return epochs if math.isinf(steps) else min(epochs, math.ceil(steps / steps_per_epoch))
