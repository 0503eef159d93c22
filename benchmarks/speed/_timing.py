"""Timing two things against each other in one run."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:  # other work on the machine then counts for less
        return time.process_time()
    return time.perf_counter()


def timed(function: Callable[[], Any], clock: Callable[[], float] = now) -> list[float]:
    start = clock()
    function()
    return [clock() - start]


def compared(
    ours: Callable[[], list[float]], reference: Callable[[], list[float]], turns: int
) -> dict[str, float]:
    """Return the turn with the median ratio. Both sides run in each turn, so a drift in speed meets both."""
    taken = [(statistics.median(ours()), statistics.median(reference())) for _ in range(turns)]
    mine, other = sorted(taken, key=lambda turn: turn[0] / turn[1])[turns // 2]
    return {"seconds": mine, "reference_seconds": other, "ratio": mine / other}


class Stopwatch(Callback):
    """A step runs from one batch's end to the next one's, loading included. A refresh is the rest of the epoch."""

    def __init__(self) -> None:
        self.steps: list[float] = []
        self.refreshes: list[float] = []
        self._last = 0.0

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        last, self._last = self._last, now()
        if index > 1:  # the first ones warm up
            self.steps.append(self._last - last)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.refreshes.append(now() - self._last)
