"""Running a module's own steps outside Lightning's loops, where no callback, logger or metric notices.

``Trainer.validate`` cannot serve here. It cannot be called inside a fit, it launches the Trainer's processes, it calls
``setup`` and ``teardown`` again, and it leaves the model cast to the Trainer's precision. A suite of modules in the
tests holds our pass equal to it.
"""

import itertools
import logging
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, cast

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer.states import RunningStage, TrainerFn, TrainerState, TrainerStatus
from lightning.pytorch.utilities import CombinedLoader
from torch import nn

from lightning_fax._model.changes import Changes
from lightning_fax._util.trainer import is_lightning_module, overrides

_TRUE_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
_LIBRARIES = ("lightning", "pytorch_lightning", "lightning_fax")


class QuietTrainer:
    """What a module sees as ``self.trainer`` during our pass: the user's Trainer, with no callback and no logger."""

    sanity_checking = testing = predicting = False
    progress_bar_callback = checkpoint_callback = early_stopping_callback = None

    def __init__(
        self, trainer: Any, model: nn.Module, data: LightningDataModule | None, training: bool
    ) -> None:
        self.user_trainer, self.model, self.datamodule = trainer, model, data
        self.lightning_module: Any = lightning_module_of(model)
        self.training, self.validating, self.evaluating = training, not training, not training
        self.inside_run = trainer.state.status == TrainerStatus.RUNNING
        stage = RunningStage.TRAINING if training else RunningStage.VALIDATING
        function = trainer.state.fn if self.inside_run else TrainerFn.VALIDATING
        self.state = TrainerState(TrainerStatus.RUNNING, function, stage)
        self.logger = DummyLogger()
        self.loggers, self.callbacks = [self.logger], list[Any]()
        self.batches: Any = []  # those of the pass that is under way
        attached = _attached_trainer(model)
        self.started: bool = attached is not None and getattr(
            attached, "started", _is_evaluating(attached)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "user_trainer"), name)

    @cached_property
    def val_dataloaders(self) -> Any:
        if self.inside_run:
            return self.user_trainer.val_dataloaders
        data = self.datamodule
        return (
            data.val_dataloader()
            if data is not None and overrides(data, "val_dataloader")
            else self.batches
        )

    @property
    def num_val_batches(self) -> list[float]:
        if self.inside_run:
            return list(self.user_trainer.num_val_batches)
        loaders = (
            [self.batches]
            if self.val_dataloaders is self.batches
            else CombinedLoader(self.val_dataloaders).flattened
        )
        return [operator.length_hint(loader) or math.inf for loader in loaders]

    def run_start_hooks(self, stage: str, changes: Changes) -> None:
        """Call the start hooks of "validation" or "test" once, and undo any swap of weights when ``changes`` closes.

        Outside a run, the user's own callbacks take part too, since one of them may swap in averaged weights.
        """
        if self.started:
            return
        self.started = True
        callbacks = [
            callback
            for callback in ([] if self.inside_run else self.user_trainer.callbacks)
            if type(callback).__module__.partition(".")[0] not in _LIBRARIES
            and any(overrides(callback, f"on_{stage}_{name}") for name in ("end", "epoch_end"))
        ]

        def hooks(*names: str) -> list[Callable[[], None]]:
            owners = [
                *((callback, (self, self.lightning_module)) for callback in callbacks),
                (self.lightning_module, ()),
            ]
            return [
                partial(getattr(owner, hook), *arguments)
                for hook in (f"on_{stage}_{name}" for name in names)
                for owner, arguments in owners
                if overrides(owner, hook)
            ]

        if starts := hooks("model_eval", "start", "epoch_start"):
            for callback in callbacks:
                changes.remember_attributes(callback)
            changed = changes.remember_weights(self.lightning_module)
            changes.callback(_swap_back, hooks("end", "epoch_end", "model_train"), changed)
            for start in starts:
                start()


def _swap_back(end_hooks: list[Callable[[], None]], changed: Callable[[], bool]) -> None:
    """Run the end hooks until they have put back the weights that the start hooks swapped.

    An optimiser may need to know of the swap. Later hooks are skipped, since they mostly sum up and log.
    """
    for hook in itertools.takewhile(lambda _: changed(), end_hooks):
        with suppress(
            Exception
        ):  # it may need a whole epoch's results; the weights are restored in any case
            hook()


def default_trainer(model: nn.Module) -> Trainer:
    """Return a Trainer for one device: the model's GPU, or this process's GPU, or else what Lightning picks."""
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    where: dict[str, Any] = {"devices": 1}
    if (
        device.type == "cuda" or torch.cuda.is_initialized()
    ):  # a DDP fit leaves each rank's own GPU current
        where = {
            "accelerator": "cuda",
            "devices": [device.index if device.type == "cuda" else torch.cuda.current_device()],
        }
    with Changes() as changes:
        for package in (
            "lightning.pytorch",
            "pytorch_lightning",
        ):  # the one imported last logs for both
            changes.set(logging.getLogger(f"{package}.utilities.rank_zero"), "disabled", True)
        return Trainer(
            **where, logger=False, enable_checkpointing=False, enable_model_summary=False
        )


def lightning_module_of(model: nn.Module) -> LightningModule | None:
    """Return the LightningModule that ``model`` is, or that ``torch.compile`` has wrapped in it, or else None."""
    inner = next(model.children(), None) if hasattr(model, "dynamo_ctx") else model
    return inner if is_lightning_module(inner) else None


def attach_quietly(
    model: nn.Module,
    trainer: Trainer | None,
    data: LightningDataModule | None,
    changes: Changes,
    training: bool = False,
) -> Trainer:
    """Return the ``QuietTrainer`` that the model and the data now have. The model is on its device, in its precision.

    With no ``trainer``, a module that has been fitted keeps the epoch and the step that it has reached.
    """
    given = trainer.user_trainer if isinstance(trainer, QuietTrainer) else trainer
    quiet = QuietTrainer(given or default_trainer(model), model, data, training)
    if progress := trainer or _attached_trainer(model):
        for name in ("current_epoch", "global_step", "max_epochs", "max_steps"):
            setattr(quiet, name, getattr(progress, name))
    changes.remember_modes(model)
    changes.remember_state(model)
    for module in (module for module in model.modules() if is_lightning_module(module)):
        module.trainer = cast(Trainer, quiet)
        vars(module).update(
            log=lambda *_, **__: None, all_gather=lambda data, *_, **__: data
        )  # one rank may be alone
    if data is not None:
        changes.set(data, "trainer", quiet)
    device, precision = quiet.strategy.root_device, quiet.precision_plugin
    dtype, tensors = (
        _TRUE_DTYPES.get(precision.precision),
        itertools.chain(model.parameters(), model.buffers()),
    )
    if any(
        t.device != device or (t.is_floating_point() and dtype not in (None, t.dtype))
        for t in tensors
    ):
        changes.remember_parameters(model)
        precision.convert_module(quiet.lightning_module or model).to(device)
    changes.enter_context(
        torch.compiler.set_stance("force_eager")
    )  # a compiled graph would ignore our hooks
    return cast(Trainer, quiet)


def _attached_trainer(model: nn.Module) -> Any:
    with suppress(RuntimeError):  # it has no Trainer
        return getattr(lightning_module_of(model), "trainer", None)


def _is_evaluating(trainer: Trainer) -> bool:
    return trainer.evaluating or trainer.sanity_checking
