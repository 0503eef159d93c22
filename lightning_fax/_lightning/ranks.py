"""Collectives. Every tensor in one is on the strategy's root device, as NCCL needs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_fax._core.checks import UsageError


def summed(trainer: Trainer, tensor: Tensor) -> Tensor:
    if trainer.world_size == 1:
        return tensor
    return trainer.strategy.reduce(tensor.to(trainer.strategy.root_device), reduce_op="sum").cpu()


def gathered(trainer: Trainer, value: float) -> list[float]:
    """Return every rank's ``value``."""
    mine = torch.zeros(trainer.world_size, dtype=torch.float64)
    mine[trainer.global_rank] = value
    return summed(trainer, mine).tolist()


def raise_together(trainer: Trainer, error: UsageError | None) -> None:
    """Raise on every rank what any rank saw, so that none is left waiting. Every rank must call this."""
    failed = gathered(trainer, error is not None)
    if any(failed):
        message = trainer.strategy.broadcast(str(error), src=failed.index(1))
        raise error or UsageError(f"On rank {failed.index(1)}: {message}")


@contextmanager
def failing_together(trainer: Trainer) -> Iterator[None]:
    """The block must hold no collective of its own."""
    failure = None
    try:
        yield
    except UsageError as error:
        failure = error
    raise_together(trainer, failure)
