"""What both callbacks need from the Trainer that they join."""

from typing import TypeVar

import torch
from lightning.pytorch import Callback, Trainer

from lightning_fax._data.wrapper import Wrapper
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import callbacks_of, datamodule_of

W = TypeVar("W", bound=Wrapper)


def wrapper_for(callback: Callback, trainer: Trainer, kind: type[W]) -> W:
    """Return the Trainer's DataModule, which must be the wrapper of this callback and of no second one."""
    data = datamodule_of(trainer)
    name = kind.callback_name
    if isinstance(data, Wrapper) and isinstance(data.base, kind):
        raise UsageError(
            f"{name} has no part in a fit on {data}, which uses the focus by itself. Remove it."
        )
    if not isinstance(data, kind):
        raise UsageError(
            f"{name} needs its wrapper. Pass `{kind.__name__}(datamodule, ...)` to `fit`; for "
            f"bare loaders, use `{kind.__name__}.from_loaders(...)`."
        )
    if sum(isinstance(other, type(callback)) for other in callbacks_of(trainer)) > 1:
        raise UsageError(f"The Trainer has more than one {name}. Keep one.")
    return data


def shared_seed(trainer: Trainer) -> int:
    """Return rank 0's seed, which ``seed_everything`` sets, without drawing from the global generator."""
    return trainer.strategy.broadcast(torch.initial_seed() % 2**63)
