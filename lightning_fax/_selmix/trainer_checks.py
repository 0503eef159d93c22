"""The Trainer settings under which SelMix cannot be right."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, XLAStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_fax._core.checks import UsageError
from lightning_fax._extract.head import Head
from lightning_fax._selmix.rounds import Rounds
from lightning_fax._selmix.wrapper import SelMixDataModule

_REFUSED = (FSDPStrategy, DeepSpeedStrategy, ModelParallelStrategy, XLAStrategy)
NEEDS_VALIDATION = "SelMix steers by the validation data"


def check_trainer(trainer: Trainer, module: LightningModule, data: SelMixDataModule) -> None:
    if isinstance(trainer.strategy, _REFUSED):
        raise UsageError(
            f"SelMixFineTune does not support {type(trainer.strategy).__name__}: it reads and restores whole weights "
            'on every rank. Use `strategy="ddp"`, or `fine_tune_head` on one device.'
        )
    if not is_overridden("validation_step", module):
        raise UsageError(f"{NEEDS_VALIDATION}, but {type(module).__name__} has no `validation_step`. Add one.")
    if not is_overridden("val_dataloader", data):
        raise UsageError(f"{NEEDS_VALIDATION}, but the DataModule has no `val_dataloader`. Add one.")
    if trainer.limit_val_batches == 0:
        raise UsageError(f"{NEEDS_VALIDATION}, but `limit_val_batches=0` turns validation off. Remove that setting.")
    interval = trainer.val_check_interval
    at_the_end = interval == 1 if isinstance(interval, float) else interval == data.pair_source.steps
    if trainer.check_val_every_n_epoch != 1 or not at_the_end:
        raise UsageError(
            "One epoch is one SelMix round, which ends in one validation pass. Remove `val_check_interval` and "
            "`check_val_every_n_epoch`, and set a round's length with `SelMixDataModule(steps_per_epoch=...)`."
        )


def check_resume(trainer: Trainer, resumed: bool) -> None:
    if trainer.ckpt_path is not None and not resumed:
        raise UsageError(
            "`ckpt_path` resumes a run, with its epoch count and optimiser, and this checkpoint is not from a "
            "SelMix run. To fine-tune its weights, pass it as `init_from` instead."
        )


def check_head_trains(trainer: Trainer, head: Head) -> None:
    optimized = {p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]}
    if not any(parameter.requires_grad and parameter in optimized for parameter in head.layer.parameters()):
        raise head.problem("is frozen or in no optimiser", "Let `configure_optimizers` train it.")


def check_pool_size(pool: Any, rounds: Rounds) -> None:
    now, stored = (0 if part is None else len(part) for part in (pool, rounds.pseudo_labels))
    if now != stored:
        raise UsageError(
            f"The checkpoint's run had an unlabeled pool of {stored} samples, and this one has {now}. Resume with "
            "the same pool, or start afresh with `init_from=`."
        )
