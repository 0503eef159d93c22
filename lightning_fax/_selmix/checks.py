"""Checks that the Trainer and the training step do what SelMix needs, and the search for the layer to train."""

import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import XLAStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_fax._data.loaders import PlainBatches
from lightning_fax._data.relay import fetch
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import Head, linear_layers
from lightning_fax._model.runner import running
from lightning_fax._model.step_checks import (
    layer_inputs,
    row_orders,
    rows_are_mixed,
    shards_weights,
    upstream,
)
from lightning_fax._selmix.training_set import TrainingSet
from lightning_fax._selmix.wrapper import SelMixDataModule
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import first_of

NEEDS_VALIDATION = "SelMix needs validation data to choose its pairs"
_LEAST_ROWS = 8
_SKIP = "If you know that to be harmless, pass `check_model=False`."


def check_trainer(trainer: Trainer, module: LightningModule, data: SelMixDataModule) -> None:
    if shards_weights(trainer) or isinstance(trainer.strategy, XLAStrategy):
        raise UsageError(
            f"SelMixFineTune does not support {type(trainer.strategy).__name__}: it reads and restores whole weights "
            'on every rank. Use `strategy="ddp"`, or `fine_tune_head` on one device.'
        )
    if not is_overridden("validation_step", module):
        raise UsageError(
            f"{NEEDS_VALIDATION}, but {type(module).__name__} has no `validation_step`. Add one."
        )
    if not is_overridden("val_dataloader", data):
        raise UsageError(
            f"{NEEDS_VALIDATION}, but the DataModule has no `val_dataloader`. Add one."
        )
    if trainer.limit_val_batches == 0:
        raise UsageError(
            f"{NEEDS_VALIDATION}, but `limit_val_batches=0` turns validation off. Remove that setting."
        )
    interval = trainer.val_check_interval
    at_the_end = (
        interval == 1 if isinstance(interval, float) else interval == data.pair_source.steps
    )
    if trainer.check_val_every_n_epoch != 1 or not at_the_end:
        raise UsageError(
            "One epoch is one SelMix round, which ends in one validation pass. Remove `val_check_interval` and "
            "`check_val_every_n_epoch`, and set a round's length with `SelMixDataModule(steps_per_epoch=...)`."
        )


def with_copies(head: Head) -> list[Head]:
    """Return the head, and then the layers that may be the same one in a copy of the network, such as an average."""

    def kind(name: str, layer: nn.Linear) -> tuple[str, int, int]:
        return name.rpartition(".")[2], layer.in_features, layer.out_features

    layers = linear_layers(head.model).items()
    alike = [
        (name, layer) for name, layer in layers if kind(name, layer) == kind(head.name, head.layer)
    ]
    copies = [
        (name, layer)
        for name, layer in alike
        if _same_parent_kind(head, name) and layer is not head.layer
    ]
    return [head, *(replace(head, name=name, layer=layer) for name, layer in copies)]


def _same_parent_kind(head: Head, name: str) -> bool:
    own, other = (head.model.get_submodule(path.rpartition(".")[0]) for path in (head.name, name))
    return type(own) is type(other)


def validated_head(trainer: Trainer, head: Head, data: SelMixDataModule) -> Head:
    """Return the copy of the head that ``validation_step`` calls, where the module holds several."""
    heads, called = with_copies(head), set()
    if len(heads) > 1:
        with (
            isolate_rng(),
            running(head.model, trainer, data, verbose=False) as runner,
            Changes() as changes,
        ):
            for other in heads:
                changes.enter_context(
                    other.layer.register_forward_hook(lambda layer, *_: called.add(layer))
                )
            next(runner.read([next(iter(first_of(data.val_dataloader())))], keep_ignored=True))
    return next((other for other in heads if other.layer in called), head)


def trained_head(trainer: Trainer, head: Head, training: TrainingSet, check_model: bool) -> Head:
    """Return the copy of the head that ``training_step`` trains, and refuse a step that mixes rows."""
    optimized = {
        p
        for optimizer in trainer.optimizers
        for group in optimizer.param_groups
        for p in group["params"]
    }
    copies = with_copies(head)
    heads = [
        found
        for found in copies
        if any(p.requires_grad and p in optimized for p in found.layer.parameters())
    ]
    if not heads:
        raise head.problem("is frozen or in no optimiser", "Let `configure_optimizers` train it.")
    if len(copies) == 1 and not check_model:
        return head
    size = max(training.rows, _LEAST_ROWS)
    indices = training.indices[
        torch.randint(len(training.indices), (size,), generator=draws.generator("rows"))
    ]
    batches: list[Any] = []
    with (
        suppress(Exception),
        isolate_rng(),
        torch.set_grad_enabled(len(copies) > 1),
    ):  # if it cannot run, go on
        (batches,) = training.one_pass(
            _Reordered(training.batches, row_orders(size)), indices, None, size
        )
        heads = [
            found
            for found in heads
            if layer_inputs(trainer, found.layer, batches[0], transfer=True) is not None
        ]
    if not heads:
        raise head.not_called()
    if check_model and rows_are_mixed(trainer, heads[0].layer, size, batches, transfer=True):
        raise UsageError(
            "`training_step`, a transfer hook or `collate_fn` shuffles or mixes the rows of a batch before the head, "
            "as a mixup of your own would, so rows would get other rows' targets. Turn that off while fine-tuning, or "
            f"use `fine_tune_head`. {_SKIP}"
        )
    return heads[0]


@dataclass(frozen=True)
class _Reordered:
    """Loads some samples once, and collates them in each of several orders."""

    batches: PlainBatches
    orders: list[list[int]]

    @property
    def datasets(self) -> list[Any]:
        return self.batches.datasets

    def __getitem__(self, indices: list[int]) -> list[Any]:
        samples, built = fetch(self.batches.dataset, indices), []
        for order in self.orders:
            with isolate_rng(include_cuda=False):
                built.append(self.batches.collate(copy.deepcopy([samples[row] for row in order])))
        return built


class LossCheck:
    """Watches one training step, uncompiled, for a part of the loss that bypasses the head."""

    def __init__(self, head: Head, changes: Changes) -> None:
        self._name = head.name
        self._features: list[Any] = []
        self._outputs: set[Any] = set()
        changes.enter_context(torch.compiler.set_stance("force_eager"))
        changes.enter_context(head.layer.register_forward_hook(self._record))

    def _record(self, layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        self._features += [features.grad_fn for features in args[:1]]
        self._outputs.add(output.grad_fn)

    def check(self, loss: Tensor) -> None:
        around = upstream([loss.grad_fn], self._outputs)
        meets_data = any(
            not hasattr(node, "variable") for node in around & upstream(self._features)
        )
        if meets_data and any(
            isinstance(getattr(node, "variable", None), nn.Parameter) for node in around
        ):
            raise UsageError(
                f"Part of the loss bypasses the head {self._name!r}, as with an auxiliary classifier, so unmixed "
                "features would be trained on the targets of mixed pairs. Turn that part off while fine-tuning, freeze "
                f"the backbone, or use `fine_tune_head`. {_SKIP}"
            )
