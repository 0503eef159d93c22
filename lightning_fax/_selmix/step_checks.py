"""Checks that a training step treats a batch of pairs as SelMix needs. A check that cannot run steps aside."""

import copy
import inspect
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_fax._core import draws
from lightning_fax._core.checks import UsageError
from lightning_fax._core.graph import upstream
from lightning_fax._extract.head import Head
from lightning_fax._lightning.changes import Changes
from lightning_fax._lightning.quiet import attach_quietly
from lightning_fax._lightning.relay import fetch
from lightning_fax._lightning.trainer import datamodule_of
from lightning_fax._lightning.transfer import transferred
from lightning_fax._selmix.training_set import PlainBatches, TrainingSet

_TRIES = 3
_LEAST_ROWS = 8
_SKIP = "If you know that to be harmless, pass `check_model=False`."


def check_rows_stay_apart(trainer: Trainer, head: Head, training: TrainingSet) -> None:
    """Let some rows of a batch change places. The other rows' features must stay as they were.

    That leaves every statistic of the batch alone, and needs no gradient, so it works for token ids too.
    """
    mingled = False
    try:
        with suppress(Exception), isolate_rng(), Changes() as changes:
            for module in head.model.modules():
                if isinstance(module, nn.Dropout | nn.RNNBase):  # a packed sequence's masks follow its order by length
                    changes.set(module, "training", False)
            mingled = _rows_mingle(trainer, head, training)
    except _PassedBy:
        raise head.not_called() from None
    if mingled:
        raise UsageError(
            "`training_step`, a transfer hook or `collate_fn` shuffles or mixes the rows of a batch before the head, "
            "as a mixup of your own would, so rows would get other rows' targets. Turn that off while fine-tuning, or "
            f"use `fine_tune_head`. {_SKIP}"
        )


def _rows_mingle(trainer: Trainer, head: Head, training: TrainingSet) -> bool:
    rows, rng = max(training.rows, _LEAST_ROWS), draws.generator("rows")
    indices = training.indices[torch.randint(len(training.indices), (rows,), generator=rng)]
    moved = [torch.randperm(rows, generator=rng)[: rows // 2].tolist() for _ in range(_TRIES)]
    ((batch, *others),) = training.one_pass(_Reordered(training.batches, moved), indices, None, rows)
    for other, places in zip(others, moved, strict=True):
        still = [row for row in range(rows) if row not in places]
        with isolate_rng():
            before = _training_features(trainer, head, batch)[still]
        with isolate_rng():
            changed = _differ(before, _training_features(trainer, head, other)[still])
        if changed and not _differ(before, _training_features(trainer, head, batch)[still]):
            return True
        torch.rand(1)  # the next try meets other draws, in case a mixup fires only now and then
    return False


@dataclass(frozen=True)
class _Reordered:
    """Builds a batch, and the same samples again with each list of rows passed on by one place."""

    batches: PlainBatches
    moved: list[list[int]]

    @property
    def datasets(self) -> list[Any]:
        return self.batches.datasets

    def __getitem__(self, indices: list[int]) -> list[Any]:
        samples, built = fetch(self.batches.dataset, indices), []
        for places in ([], *self.moved):
            source = dict(zip(places, places[1:] + places[:1], strict=True))
            with isolate_rng(include_cuda=False):
                built.append(
                    self.batches.collate(copy.deepcopy([samples[source.get(k, k)] for k in range(len(samples))]))
                )
        return built


class _PassedBy(BaseException):
    """The step ran to its end without the head."""


class _AtHead(BaseException):
    """Ends a step at the head, before it can log or optimise. A user's `except Exception` lets it pass."""


def _training_features(trainer: Trainer, head: Head, batch: Any) -> Tensor:
    def stop(_: nn.Module, args: tuple[Any, ...]) -> None:
        raise _AtHead(args[0].float().cpu())

    data, step = datamodule_of(trainer), trainer.lightning_module.training_step
    try:
        with Changes() as changes, torch.no_grad():
            quiet = attach_quietly(head.model, trainer, data, changes, training=True)
            changes.enter_context(head.layer.register_forward_pre_hook(stop, prepend=True))
            shown = transferred(copy.deepcopy(batch), quiet, data)
            with trainer.precision_plugin.forward_context():
                step(*(shown, 0)[: len(inspect.signature(step).parameters)])
    except _AtHead as reached:
        return reached.args[0]
    raise _PassedBy


def _differ(features: Tensor, others: Tensor) -> bool:
    return bool((features - others).norm() > 0.03 * (features - features.mean(0)).norm() + 1e-4 * features.norm())


class LossCheck:
    """Watches one training step, uncompiled, for a loss that goes round the head."""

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
        meets_data = any(not hasattr(node, "variable") for node in around & upstream(self._features))
        if meets_data and any(isinstance(getattr(node, "variable", None), nn.Parameter) for node in around):
            raise UsageError(
                f"Part of the loss goes round the head {self._name!r}, as with an auxiliary classifier, so "
                "unmixed features would meet the pairs' targets. Turn that part off while fine-tuning, freeze the "
                f"backbone, or use `fine_tune_head`. {_SKIP}"
            )
