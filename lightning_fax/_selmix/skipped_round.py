"""Measuring the round whose validation Lightning skips: that of a checkpoint saved on an epoch's last step."""

import itertools
from contextlib import ExitStack

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lightning_fax._core.checks import UsageError
from lightning_fax._lightning.trainer import callbacks_of, datamodule_of, first_of
from lightning_fax._lightning.transfer import transferred
from lightning_fax._scoring.logits import Caller
from lightning_fax._scoring.statistics import Statistics
from lightning_fax._scoring.tap import HeadTap
from lightning_fax._selmix.best import BestWeights
from lightning_fax._selmix.freezing import remember_modes
from lightning_fax._selmix.validation_pass import ValidationPass

WARNING = (
    "The checkpoint was saved on a round's last step. Lightning skips that round's validation, and calling the model "
    "does not give what `validation_step` does, so the next round draws from the same distribution again. For an "
    "exact resume, save checkpoints at the end of an epoch, or pass `forward=`."
)


def enter_evaluation(trainer: Trainer, module: LightningModule, undo: ExitStack) -> None:
    remember_modes(module, undo)
    module.eval()
    undo.enter_context(torch.no_grad())
    undo.enter_context(isolate_rng())
    undo.callback(setattr, trainer, "training", True)
    trainer.validating = True


def measure(
    trainer: Trainer, module: LightningModule, tap: HeadTap, caller: Caller, weights: BestWeights, best_counts: Tensor
) -> Statistics | None:
    """Call the model ourselves, or return None unless that reproduces the best round's counts from its weights."""
    if any(isinstance(callback, WeightAveraging) for callback in callbacks_of(trainer)):
        return None
    try:
        with weights.shown(module):
            trusted = torch.equal(_one_pass(trainer, module, tap, caller).confusion, best_counts)
    except (UsageError, RuntimeError, TypeError):  # the model takes other inputs than the batch holds
        tap.disarm()
        return None
    return _one_pass(trainer, module, tap, caller) if trusted else None


def _one_pass(trainer: Trainer, module: LightningModule, tap: HeadTap, caller: Caller) -> Statistics:
    counting = ValidationPass(trainer, tap, caller, audit=False, check_forward=False)
    loader, size = first_of(trainer.val_dataloaders), trainer.num_val_batches[0]
    for batch in itertools.islice(loader, None if size == float("inf") else int(size)):
        batch = transferred(batch, trainer, module, datamodule_of(trainer))
        counting.start_batch(batch)
        with trainer.precision_plugin.forward_context():
            counting.end_batch(batch, {"logits": caller.logits(module, batch, tap.head.num_classes)})
    return counting.finish()
