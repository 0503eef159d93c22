"""Checking that our call of a LightningModule gives its last layer what the module's own step does."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_fax._core.checks import UsageError
from lightning_fax._scoring.logits import Caller


class _Reached(BaseException):
    """Ends a step at the layer, before it can log or update a metric. A user's `except Exception` lets it pass."""


def check_call(model: nn.Module, batch: Any, caller: Caller) -> None:
    """A ``forward=`` is taken on trust, and so is a step that cannot run outside a Trainer's loop."""
    if caller.forward is not None or not isinstance(model, LightningModule):
        return
    name = next((name for name in ("validation_step", "test_step") if is_overridden(name, model)), None)
    if name is None or (layer := _last_layer(model, lambda: caller.logits(model, batch))) is None:
        return
    step = getattr(model, name)
    needed = [p for p in inspect.signature(step).parameters.values() if p.default is p.empty][1:]
    indices = [0 for parameter in needed if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    ours, theirs = _input_of(layer, lambda: caller.logits(model, batch)), None
    with suppress(Exception):
        theirs = _input_of(layer, lambda: step(batch, *indices))
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return
    if (ours.float() - theirs.float()).norm() > 0.02 * ours.float().norm():
        raise UsageError(
            f"Calling the model on the inputs gives other features than its `{name}` does, so the scores would be "
            "wrong. Pass `forward=`, a function (model, batch) that gives the logits as the step does."
        )


def _last_layer(model: nn.Module, run: Callable[[], Any]) -> nn.Module | None:
    ran: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                hooks.enter_context(module.register_forward_pre_hook(lambda module, _: ran.append(module)))
        run()
    return ran[-1] if ran else None


def _input_of(layer: nn.Module, run: Callable[[], Any]) -> Tensor | None:
    def stop(_: nn.Module, args: tuple[Any, ...]) -> None:
        raise _Reached(args[0] if args else None)

    try:
        with layer.register_forward_pre_hook(stop):
            run()
    except _Reached as reached:
        return reached.args[0]
    return None
