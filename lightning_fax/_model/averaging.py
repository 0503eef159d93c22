"""Lightning's ``WeightAveraging`` saves and validates a copy of its own, which a change to the model must reach too."""

import itertools
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

from lightning_fax._model.quiet import lightning_module_of
from lightning_fax._util.packages import both
from lightning_fax._util.trainer import averages_weights, callbacks_of


def averaging_trainers(model: nn.Module, given: Trainer | None) -> list[Any]:
    """Return the Trainers that hold this model and average its weights: that of its last run, and the given one."""
    module = lightning_module_of(model)
    if module is None:
        return []
    trainers = {given}
    with suppress(RuntimeError):  # the model has met no Trainer
        trainers.add(module.trainer)
    return [
        trainer
        for trainer in trainers
        if trainer is not None and trainer.lightning_module is module and averages_weights(trainer)
    ]


@torch.no_grad()
def replace_average(trainer: Trainer) -> None:
    """Make the average equal the Trainer's model, as it does at the end of a fit."""
    module = trainer.lightning_module
    tensors = list(itertools.chain(module.parameters(), module.buffers()))
    own = [tensor.to("cpu", copy=True) for tensor in tensors]
    for callback in callbacks_of(trainer):
        if isinstance(callback, both(WeightAveraging)):
            # The callback's public way to its average is to swap it with the model's weights.
            callback.on_validation_epoch_start(trainer, module)
            for tensor, values in zip(tensors, own, strict=True):
                tensor.data.copy_(values)
            callback.on_validation_epoch_end(trainer, module)
