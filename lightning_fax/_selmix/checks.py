"""Checks that the Trainer and the training step do what SelMix needs, and the search for the layers to use."""

from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import XLAStrategy
from torch import Tensor, nn

from lightning_fax._data.source import Source
from lightning_fax._data.task import Tags
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import HeadLayer
from lightning_fax._model.runner import Runner
from lightning_fax._model.trace import Trace, upstream
from lightning_fax._model.training_step import (
    layer_inputs,
    row_orders,
    rows_are_mixed,
    shards_weights,
)
from lightning_fax._selmix.training_set import TrainingSet
from lightning_fax._selmix.wrapper import DEFAULT_STEPS, SelMixDataModule
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError
from lightning_fax._util.packages import both
from lightning_fax._util.trainer import first_of, overrides

NEEDS_VALIDATION = "SelMix needs validation data to choose its pairs"
_LEAST_ROWS = 8
_SKIP = "If you know that to be harmless, pass `check_model=False`."


def check_same_options(data: SelMixDataModule, steps_per_epoch: int, **keys: Any) -> None:
    """Refuse the callback's options for the data, where the user's own wrapper has other ones."""
    layout = data.batch_layout
    has_other_steps = steps_per_epoch not in (DEFAULT_STEPS, data.pair_source.steps)
    if has_other_steps or layout.with_options(**keys) != layout:
        raise UsageError(
            "SelMixFineTune and SelMixDataModule differ in `steps_per_epoch`, `input_key` or "
            "`target_key`. Where you pass the wrapper yourself, give these to it alone."
        )


def check_strategy(trainer: Trainer) -> None:
    if shards_weights(trainer) or isinstance(trainer.strategy, both(XLAStrategy)):
        raise UsageError(
            f"SelMixFineTune does not support {type(trainer.strategy).__name__}: it reads and "
            'restores whole weights on every rank. Use `strategy="ddp"`, or `fine_tune_head` on '
            "one device."
        )


def check_fit(trainer: Trainer, module: LightningModule, data: SelMixDataModule) -> None:
    """Refuse a fit in which the rounds cannot run."""
    if not overrides(module, "validation_step"):
        raise UsageError(
            f"{NEEDS_VALIDATION}, but {type(module).__name__} has no `validation_step`. Add one."
        )
    if not overrides(data, "val_dataloader"):
        raise UsageError(
            f"{NEEDS_VALIDATION}, but `fit` got no validation loader, and found no "
            "`val_dataloader`. Add one."
        )
    if trainer.limit_val_batches == 0:
        raise UsageError(
            f"{NEEDS_VALIDATION}, but `limit_val_batches=0` turns validation off. Remove that "
            "setting."
        )
    # A float is a share of the epoch, and an integer is a number of batches.
    interval = trainer.val_check_interval
    whole_epoch = 1 if isinstance(interval, float) else data.pair_source.steps
    if trainer.check_val_every_n_epoch != 1 or interval != whole_epoch:
        raise UsageError(
            "One epoch is one SelMix round, which ends in one validation pass. Remove "
            "`val_check_interval` and `check_val_every_n_epoch`, and set a round's length with "
            "`steps_per_epoch`."
        )
    if data.pair_source.source.multilabel:
        Tags().require_one_class("SelMix")


def validated_head(trainer: Trainer, head: HeadLayer, source: Source) -> HeadLayer:
    """Return the copy of the head that ``validation_step`` calls, where the module holds several."""
    copies = head.copies()
    if len(copies) == 1:
        return head
    with draws.isolated(), Runner(head.model, source, trainer) as runner, Changes() as changes:
        batch = next(iter(first_of(source.base.val_dataloader())))
        trace = Trace(head.model, changes)
        list(runner.run([batch]))
    return next((copy for copy in copies if trace.calls_of(copy.layer)), head)


def trained_head(
    trainer: Trainer, head: HeadLayer, training: TrainingSet, check_model: bool
) -> HeadLayer:
    """Return the copy of the head that ``training_step`` trains, and refuse a step that mixes rows."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    optimized = {p for group in groups for p in group["params"] if p.requires_grad}
    copies = head.copies()
    trained = [copy for copy in copies if not optimized.isdisjoint(copy.layer.parameters())]
    if not trained:
        raise head.problem("is frozen or in no optimiser", "Let `configure_optimizers` train it.")
    if len(copies) == 1 and not check_model:
        return head

    rows = max(training.rows, _LEAST_ROWS)
    drawn = torch.randint(len(training.indices), (rows,), generator=draws.generator("rows"))
    batches: list[Any] = []
    # If the step cannot run here, the fit goes on unchecked. Gradients tell a copy that trains
    # from one that only teaches.
    with suppress(Exception), draws.isolated(), torch.set_grad_enabled(len(copies) > 1):
        (batches,) = training.read(
            "reordered", training.indices[drawn], row_orders(rows), rows=rows
        )
        trained = [
            copy
            for copy in trained
            if layer_inputs(trainer, copy.layer, batches[0], transfer=True) is not None
        ]
    if not trained:
        raise head.not_called()
    if check_model and rows_are_mixed(trainer, trained[0].layer, rows, batches, transfer=True):
        raise UsageError(
            "`training_step`, a transfer hook or `collate_fn` shuffles or mixes the rows of a "
            "batch before the head, as a mixup of your own would, so rows would get other rows' "
            f"targets. Turn that off while fine-tuning, or use `fine_tune_head`. {_SKIP}"
        )
    return trained[0]


def check_loss(loss: Tensor, head: HeadLayer, trace: Trace) -> None:
    """Refuse a traced training step in which a part of the loss trains the backbone without passing the head."""
    calls = trace.calls_of(head.layer)
    around_head = upstream([loss.grad_fn], stops={call.node for call in calls})
    shared = around_head & upstream(call.input_node for call in calls)
    # Only the leaves of autograd's graph have a `variable`. A penalty on the weights shares
    # nothing else with the features.
    uses_features = any(not hasattr(node, "variable") for node in shared)
    leaves = (getattr(node, "variable", None) for node in around_head)
    if uses_features and any(isinstance(leaf, nn.Parameter) for leaf in leaves):
        raise UsageError(
            f"Part of the loss bypasses the head {head.name!r}, as with an auxiliary classifier, "
            "so unmixed features would be trained on the targets of mixed pairs. Turn that part "
            f"off while fine-tuning, freeze the backbone, or use `fine_tune_head`. {_SKIP}"
        )
