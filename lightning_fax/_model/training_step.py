"""Measuring what a user's ``training_step`` does with a batch. Mirroring and SelMix both pair a batch's rows."""

import copy
import inspect
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor, nn

from lightning_fax._model import quiet
from lightning_fax._model.agreement import close
from lightning_fax._model.changes import Changes
from lightning_fax._util import draws
from lightning_fax._util.packages import both
from lightning_fax._util.trainer import datamodule_of

_TRIES = 3
# How much a row's place in its batch may change its features.
_NOISE = {"spread": 0.03, "size": 1e-4}


class _LayerReached(BaseException):
    """Ends a step at a layer, before it can log or optimise. A user's `except Exception` lets it pass."""


def shards_weights(trainer: Trainer) -> bool:
    """Return whether each process holds only a part of the weights, so that we cannot call the module ourselves."""
    kinds = (*both(FSDPStrategy), *both(DeepSpeedStrategy), *both(ModelParallelStrategy))
    return isinstance(trainer.strategy, kinds)


def row_orders(size: int) -> list[list[int]]:
    """Return the order of a batch's rows as it is, and then a few in which half of the rows have changed places."""
    generator = draws.generator("rows")
    orders = torch.arange(size).repeat(1 + _TRIES, 1)
    for order in orders[1:]:
        places = torch.randperm(size, generator=generator)[: size // 2]
        order[places] = places.roll(-1)
    return orders.tolist()


def rows_are_mixed(
    trainer: Trainer, layer: nn.Module, size: int, batches: Iterable[Any], *, transfer: bool
) -> bool:
    """Return whether the training step shuffles or mixes the rows of a batch before they reach ``layer``.

    The rows that keep their place when others are reordered must keep their features. That leaves every statistic of
    the batch alone, and needs no gradient, so it works for token ids too. If the check cannot run, the answer is no.

    Args:
        trainer: The Trainer of the running fit.
        layer: The head.
        size: The number of rows in the batch.
        batches: One batch in each of the ``row_orders(size)``.
        transfer: Whether they have yet to go through the transfer hooks.
    """
    unchanged, *orders = torch.tensor(row_orders(size))

    def features(batch: Any) -> Any:
        return layer_inputs(trainer, layer, batch, transfer=transfer)

    with suppress(Exception), draws.isolated(), torch.no_grad(), Changes() as changes:
        for module in trainer.lightning_module.modules():
            # Dropout masks may follow a sequence's place by length, and batch statistics follow
            # the noise of all rows.
            has_dropout = isinstance(module, nn.Dropout | nn.RNNBase)
            if has_dropout or hasattr(module, "track_running_stats"):
                changes.set(module, "training", False)
        batch, *others = batches
        for other, order in zip(others, orders, strict=True):
            still = order == unchanged
            with draws.isolated():
                before = features(batch)[still]
            with draws.isolated():
                after = features(other)[still]
            # A change counts only if the same batch does repeat its features.
            is_changed = not close(after, before, **_NOISE)
            if is_changed and close(features(batch)[still], before, **_NOISE):
                return True
            # The next try meets other draws, in case a mixup fires only now and then.
            torch.rand(1)
    return False


def layer_inputs(
    trainer: Trainer, layer: nn.Module, batch: Any, *, transfer: bool
) -> Tensor | None:
    """Run the training step as far as ``layer``, leaving no trace. Return its input, or None if it is not called.

    With gradients enabled, a call under ``torch.no_grad`` does not count, such as that of a teacher network.
    """
    needs_gradients = torch.is_grad_enabled()

    def stop(_: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled() or not needs_gradients:
            raise _LayerReached(args[0].detach().float().cpu())

    data = datamodule_of(trainer)
    module = trainer.lightning_module
    try:
        with warnings.catch_warnings(action="ignore"), Changes() as changes:
            quiet.attach(module, trainer, data, changes, training=True)
            changes.enter_context(layer.register_forward_pre_hook(stop, prepend=True))
            batch = copy.deepcopy(batch)
            if transfer:
                batch = quiet.transferred(batch, trainer, quiet.transfer_hooks(module, data))
            wanted = len(inspect.signature(module.training_step).parameters)
            with trainer.precision_plugin.forward_context():
                module.training_step(*(batch, 0)[:wanted])
    except _LayerReached as reached:
        return reached.args[0]
    return None
