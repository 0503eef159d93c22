"""Running a module's own steps outside Lightning's loops, where no callback, logger or metric notices."""

import copy
import itertools
import logging
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer.states import RunningStage
from torch import nn

from lightning_fax._lightning.changes import Changes

_TRUE_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}


class _QuietTrainer(Trainer):
    """A view of the user's Trainer: its device, precision and progress, with no callback and no logger."""

    lightning_module: Any = None
    model: Any = None


def default_trainer(model: nn.Module) -> Trainer:
    """Return a Trainer for one device: the GPU that the model is on, or else the one that Lightning picks."""
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    where: dict[str, Any] = {"accelerator": "cuda", "devices": [device.index]} if device.type == "cuda" else {}
    with Changes() as changes:
        announcer = logging.getLogger("lightning.pytorch.utilities.rank_zero")
        changes.set(announcer, "disabled", True)
        return Trainer(**{"devices": 1, **where}, logger=False, enable_checkpointing=False, enable_model_summary=False)


def lightning_module_of(model: nn.Module) -> LightningModule | None:
    """``torch.compile`` returns a wrapper that hands out the attributes of its one child."""
    inner = next(model.children(), None) if hasattr(model, "dynamo_ctx") else model
    return inner if isinstance(inner, LightningModule) else None


def is_validating(module: LightningModule) -> bool:
    try:
        return module.trainer.evaluating or module.trainer.sanity_checking
    except RuntimeError:  # it has no Trainer
        return False


def attach_quietly(
    model: nn.Module, trainer: Trainer, data: LightningDataModule | None, changes: Changes, training: bool = False
) -> Trainer:
    """Return the quiet Trainer that the model and the data now have. The model is on its device, in its precision."""
    module, quiet = lightning_module_of(model), object.__new__(_QuietTrainer)
    state = copy.copy(trainer.state)
    state.stage = RunningStage.TRAINING if training else RunningStage.VALIDATING
    vars(quiet).update(vars(trainer), state=state, callbacks=[], datamodule=data, lightning_module=module, model=model)
    quiet.loggers = [DummyLogger()]
    changes.remember_modes(model)
    changes.remember_state(model)
    if module is not None:
        module.trainer = quiet
        vars(module).update(log=lambda *_, **__: None, all_gather=lambda data, *_, **__: data)  # one rank may be alone
    if data is not None:
        changes.set(data, "trainer", quiet)
    device, precision = trainer.strategy.root_device, trainer.precision_plugin
    dtype, tensors = _TRUE_DTYPES.get(precision.precision), itertools.chain(model.parameters(), model.buffers())
    if any(t.device != device or (t.is_floating_point() and dtype not in (None, t.dtype)) for t in tensors):
        changes.lend_parameters(model)
        precision.convert_module(module or model).to(device)
    changes.enter_context(torch.compiler.set_stance("force_eager"))  # a compiled graph would ignore our hooks
    return quiet
