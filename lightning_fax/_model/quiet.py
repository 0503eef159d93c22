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
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer.states import RunningStage, TrainerFn, TrainerState, TrainerStatus
from lightning.pytorch.utilities import CombinedLoader, move_data_to_device
from torch import nn
from torchmetrics import Metric

from lightning_fax._model.changes import Changes
from lightning_fax._util.packages import both
from lightning_fax._util.trainer import is_lightning_module, overrides

_TRUE_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
_LIBRARIES = ("lightning", "pytorch_lightning", "lightning_fax")
TRANSFER_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"


class QuietTrainer:
    """What a module sees as ``self.trainer`` during our pass: the user's Trainer, with no callback and no logger.

    Attributes:
        batches: Those of the pass that is under way.
        started: Whether the start hooks of a stage have run.
        has_swapped: Whether they gave the model other weights.
    """

    sanity_checking = testing = predicting = False
    progress_bar_callback = checkpoint_callback = early_stopping_callback = None

    def __init__(
        self, trainer: Any, model: nn.Module, data: LightningDataModule | None, training: bool
    ) -> None:
        self.user_trainer = getattr(trainer, "user_trainer", trainer)  # passes may nest
        self.model = model
        self.datamodule = data
        self.lightning_module = lightning_module_of(model)
        self.training = training
        self.validating = self.evaluating = not training
        self.logger = DummyLogger()
        self.loggers = [self.logger]
        self.callbacks: list[Any] = []
        self.batches: Any = []

        state = self.user_trainer.state
        self._inside_run = state.status == TrainerStatus.RUNNING
        function = state.fn if self._inside_run else TrainerFn.VALIDATING
        stage = RunningStage.TRAINING if training else RunningStage.VALIDATING
        self.state = TrainerState(TrainerStatus.RUNNING, function, stage)

        self.started = self.has_swapped = False
        self._earlier: Any = None  # the Trainer that the module had before
        with suppress(RuntimeError, AttributeError):  # it has none
            self._earlier = self.lightning_module.trainer
            is_evaluating = self._earlier.evaluating or self._earlier.sanity_checking
            self.started = getattr(self._earlier, "started", is_evaluating)
            self.has_swapped = getattr(self._earlier, "has_swapped", False)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "user_trainer"), name)

    @cached_property
    def val_dataloaders(self) -> Any:
        if self._inside_run:
            return self.user_trainer.val_dataloaders
        if self.datamodule is not None and overrides(self.datamodule, "val_dataloader"):
            return self.datamodule.val_dataloader()
        return self.batches

    @property
    def num_val_batches(self) -> list[float]:
        if self._inside_run:
            return list(self.user_trainer.num_val_batches)
        loaders = [self.batches]
        if self.val_dataloaders is not self.batches:
            given = self.val_dataloaders
            is_combined = isinstance(given, both(CombinedLoader))
            loaders = (given if is_combined else CombinedLoader(given)).flattened
        return [operator.length_hint(loader) or math.inf for loader in loaders]

    @property
    def test_dataloaders(self) -> Any:
        return self.batches if self.testing else self.user_trainer.test_dataloaders

    @property
    def num_test_batches(self) -> list[float]:
        return [operator.length_hint(self.batches) or math.inf]

    def show_stage(self, stage: str | None) -> None:
        """Look as the Trainer does while it runs the step of this stage: "test", or else validation."""
        self.testing = stage == "test"
        self.validating = not self.testing
        running = RunningStage.TESTING if self.testing else RunningStage.VALIDATING
        function = TrainerFn.TESTING if self.testing else TrainerFn.VALIDATING
        self.state = replace(
            self.state, stage=running, fn=self.state.fn if self._inside_run else function
        )

    def keep_progress(self) -> None:
        """Show a module that has been fitted the epoch and the step that it has reached."""
        if self._earlier is not None:
            for name in ("current_epoch", "global_step", "max_epochs", "max_steps"):
                setattr(self, name, getattr(self._earlier, name))

    @torch.no_grad()
    def run_start_hooks(self, stage: str, changes: Changes) -> None:
        """Call the start hooks of a stage once, and undo any swap of weights when ``changes`` closes.

        Outside a run, the user's own callbacks take part too, since one of them may swap in averaged weights.
        """
        if self.started:
            return
        self.started = True
        module = self.lightning_module
        callbacks = [
            callback
            for callback in ([] if self._inside_run else self.user_trainer.callbacks)
            if type(callback).__module__.partition(".")[0] not in _LIBRARIES
            and any(overrides(callback, f"on_{stage}_{name}") for name in ("end", "epoch_end"))
        ]

        def hooks(*names: str) -> list[Callable[[], None]]:
            found: list[Callable[[], None]] = []
            for name, owner in itertools.product(names, [*callbacks, module]):
                if overrides(owner, f"on_{stage}_{name}"):
                    hook = getattr(owner, f"on_{stage}_{name}")
                    found.append(hook if owner is module else partial(hook, self, module))
            return found

        start_hooks = hooks("model_eval", "start", "epoch_start")
        if not start_hooks:
            return
        for callback in callbacks:
            changes.remember_attributes(callback)
        have_changed = changes.remember_weights(module)
        changes.callback(_swap_back, hooks("end", "epoch_end", "model_train"), have_changed)
        children = list(module.children())
        for hook in start_hooks:
            hook()
        self.has_swapped = have_changed() or list(module.children()) != children


def attach(
    model: nn.Module,
    trainer: Trainer,
    data: LightningDataModule | None,
    changes: Changes,
    training: bool = False,
) -> QuietTrainer:
    """Give the model and the data a ``QuietTrainer``, and put the model on its device and in its precision."""
    quiet: Any = QuietTrainer(trainer, model, data, training)
    changes.remember_modes(model)
    changes.remember_state(model)
    module: Any
    for module in filter(is_lightning_module, model.modules()):
        module.trainer = quiet
        # One rank may run alone, so nothing may wait for the others.
        vars(module).update(log=lambda *_, **__: None, all_gather=lambda data, *_, **__: data)
    for module in model.modules():
        if isinstance(module, Metric):
            module.distributed_available_fn = lambda: False
    if data is not None:
        changes.set(data, "trainer", quiet)

    device = trainer.strategy.root_device
    dtype = _TRUE_DTYPES.get(trainer.precision_plugin.precision)
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        needs_cast = tensor.is_floating_point() and dtype not in (None, tensor.dtype)
        if tensor.device != device or needs_cast:
            changes.remember_parameters(model)
            trainer.precision_plugin.convert_module(quiet.lightning_module or model).to(device)
            break
    # A compiled graph would ignore our hooks.
    changes.enter_context(torch.compiler.set_stance("force_eager"))
    return quiet


def transferred(batch: Any, trainer: Trainer, hooks: list[Any]) -> Any:
    """Bring a batch to the model as the Trainer would: in its precision, on its device and through the hooks."""
    before, move, after = hooks
    device = trainer.strategy.root_device
    batch = trainer.precision_plugin.convert_input(batch)
    batch = before(batch, 0) if before else batch
    batch = move(batch, device, 0) if move else move_data_to_device(batch, device)
    return after(batch, 0) if after else batch


def transfer_hooks(model: nn.Module, data: LightningDataModule | None) -> list[Any]:
    """Return the user's three transfer hooks, or None for each that is missing. The DataModule's go first."""
    owners = data, lightning_module_of(model)
    return [
        next((getattr(owner, name) for owner in owners if overrides(owner, name)), None)
        for name in TRANSFER_HOOKS
    ]


def default_trainer(model: nn.Module) -> Trainer:
    """Return a Trainer for one device: the model's GPU, or this process's GPU, or else what Lightning picks."""
    parameter = next(model.parameters(), None)
    where: dict[str, Any] = {"devices": 1}
    if parameter is not None and parameter.is_cuda:
        where = {"accelerator": "cuda", "devices": [parameter.device.index]}
    elif torch.cuda.is_initialized():  # a DDP fit leaves each rank's own GPU current
        where = {"accelerator": "cuda", "devices": [torch.cuda.current_device()]}
    with Changes() as changes:
        # The package that was imported last logs for both.
        for package in ("lightning.pytorch", "pytorch_lightning"):
            changes.set(logging.getLogger(f"{package}.utilities.rank_zero"), "disabled", True)
        return Trainer(
            **where, logger=False, enable_checkpointing=False, enable_model_summary=False
        )


def lightning_module_of(model: nn.Module) -> Any:
    """Return the LightningModule that ``model`` is, or that ``torch.compile`` has wrapped in it, or else None."""
    inner = next(model.children(), None) if hasattr(model, "dynamo_ctx") else model
    return inner if is_lightning_module(inner) else None


def _swap_back(end_hooks: list[Callable[[], None]], have_changed: Callable[[], bool]) -> None:
    """Run the end hooks until they have put back the weights that the start hooks swapped.

    An optimiser may need to know of the swap. Later hooks are skipped, since they mostly sum up and log.
    """
    for hook in end_hooks:
        if not have_changed():
            return
        # It may need a whole epoch's results. The weights are restored in any case.
        with suppress(Exception):
            hook()
