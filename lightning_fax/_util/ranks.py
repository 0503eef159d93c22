"""Collectives. Every tensor in one is on the strategy's root device, as NCCL needs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_fax._util.checks import UsageError


def summed(trainer: Trainer, tensor: Tensor) -> Tensor:
    if trainer.world_size == 1:
        return tensor
    return trainer.strategy.reduce(tensor.to(trainer.strategy.root_device), reduce_op="sum").to(
        tensor.device
    )


def gathered(trainer: Trainer, tensor: Tensor) -> Tensor:
    """Return every rank's ``tensor``, stacked."""
    mine = tensor.new_zeros(trainer.world_size, *tensor.shape)
    mine[trainer.global_rank] = tensor
    return summed(trainer, mine)


def objects(trainer: Trainer, mine: Any) -> list[Any]:
    """Return every rank's object."""
    return [trainer.strategy.broadcast(mine, src=rank) for rank in range(trainer.world_size)]


def distributed_sampler(loader: Any) -> DistributedSampler | None:
    samplers = (
        getattr(loader, "sampler", None),
        getattr(getattr(loader, "batch_sampler", None), "sampler", None),
    )
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


def real_rows(sampler: Any) -> float:
    """Return how many of this rank's rows come before the duplicates with which the sampler evens out the ranks."""
    if sampler is None or len(sampler) * sampler.num_replicas != sampler.total_size:
        return math.inf
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))


def raise_together(trainer: Trainer, error: UsageError | None) -> None:
    """Raise on every rank what any rank saw, so that none is left waiting. Every rank must call this."""
    failed = gathered(trainer, torch.tensor(int(error is not None))).tolist()
    if any(failed):
        message = trainer.strategy.broadcast(str(error), src=failed.index(1))
        raise error or UsageError(f"On rank {failed.index(1)}: {message}")


@contextmanager
def failing_together(trainer: Trainer) -> Iterator[None]:
    """Raise on every rank a ``UsageError`` from any rank's block. The block must hold no collective operation."""
    failure = None
    try:
        yield
    except UsageError as error:
        failure = error
    raise_together(trainer, failure)
