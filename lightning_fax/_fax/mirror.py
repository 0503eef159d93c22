"""Mirroring inside the user's own training step: a hook on each head, and the checks that it did its work."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_fax._data import rows
from lightning_fax._fax.head_check import why_not_head
from lightning_fax._model.changes import StepHook
from lightning_fax._model.head_layer import find_head, linear_layers
from lightning_fax._model.mirroring import PairedRandomness, mirrored
from lightning_fax._model.trace import Trace
from lightning_fax._model.training_step import row_orders, rows_are_mixed, shards_weights
from lightning_fax._util.checks import UsageError
from lightning_fax.focus._base import beside, describe
from lightning_fax.focus._focusing import Focusing

_LISTED_LAYERS = 6
_OTHER_WAY = 'or use `strategy="swap"`, which needs no head'


class Mirror:
    """Mirrors the outputs of the model's heads between ``start_batch`` and ``end_batch``, until it is closed.

    Where the user has named no head, it takes the last ``nn.Linear``. The first step that trains is traced, to see
    whether that was right.
    """

    def __init__(self, trainer: Trainer, focusing: Focusing) -> None:
        self._trainer = trainer
        self._model = trainer.lightning_module
        self._is_guessed = not focusing.heads
        self._is_verified = False
        self._has_trained = False  # in the current step
        self._trace: Trace | None = None

        heads = {name: self._submodule(name) for name in focusing.heads or [self._last_linear()]}
        self._first_name, self._first_head = next(iter(heads.items()))
        self._hooks = {name: _MirrorHook(focusing.mirror_scale) for name in heads}
        self._undo = ExitStack()
        self._during_batch = self._undo.enter_context(ExitStack())
        self._size = 0  # of the batch that is being mirrored
        self._switches = [
            StepHook(head.register_forward_hook(self._hooks[name])) for name, head in heads.items()
        ]
        # A compiled model that has already run would ignore a change of hooks.
        torch.compiler.reset()
        self._undo.callback(torch.compiler.reset)

    def start_batch(
        self, batch: Any, inputs: Any, alpha: float, generator: torch.Generator
    ) -> None:
        """Mirror the coming batch, whose ``inputs`` are full and then focused. With chance alpha a pair is left out."""
        size = rows.size_of(batch, inputs)
        if not self._is_verified:
            self._refuse_mixed_rows(batch, size)
        chosen = torch.rand(size // 2, generator=generator, dtype=torch.float64) >= alpha
        chosen = beside(rows.tensors_in(inputs)[0], chosen.repeat(2))
        for hook in self._hooks.values():
            hook.chosen = chosen
            hook.has_fired = False
        self._has_trained = False
        self._size = size
        self._turn_on(traced=not self._is_verified)

    def keep_out_of(self, checkpoint: dict[str, Any]) -> None:
        """Where another callback saves during a batch, take the hooks off a network among the hyperparameters."""
        key = self._model.CHECKPOINT_HYPER_PARAMS_KEY
        if self._size and key in checkpoint:
            self._during_batch.close()
            checkpoint[key] = copy.deepcopy(checkpoint[key])
            self._turn_on(traced=self._trace is not None)

    def before_backward(self, loss: Tensor) -> None:
        """On the first step, check that a guessed head gives the model's output and is the only way to the loss."""
        self._has_trained = True
        if self._trace and self._is_guessed and self._hooks[self._first_name].has_fired:
            cause = why_not_head(self._trace, self._first_head, loss)
            if cause:
                raise self._error(self._first_name, f"is the last nn.Linear, but {cause}")
        self._trace = None

    def end_batch(self) -> None:
        """Stop mirroring, and refuse a step that trained and was not mirrored."""
        self._during_batch.close()
        self._size = 0
        is_manual = not self._model.automatic_optimization
        # A bare `loss.backward()` does not reach `before_backward`.
        if is_manual and self._trace and any(call.node for call in self._trace.calls):
            self._has_trained = True
        self._trace = None
        # Under manual optimisation, the heads may take turns after the first step.
        must_fire = self._has_trained and not (is_manual and self._is_verified)
        for name, hook in self._hooks.items():
            hook.chosen = None
            if hook.wrong_output:
                raise self._error(name, f"gives {hook.wrong_output}, not one row for each")
            if must_fire and not hook.has_fired:
                cause = "was not called with gradients in `training_step`, as with `F.linear`"
                raise self._error(name, cause)
        self._is_verified |= self._has_trained

    def close(self) -> None:
        """Remove the hooks."""
        self._undo.close()

    def _turn_on(self, traced: bool) -> None:
        for switch in self._switches:
            switch.turn_on(self._during_batch)
        self._during_batch.enter_context(PairedRandomness(self._size))
        if traced:
            self._trace = Trace(self._model, self._during_batch, head=self._first_head)

    def _last_linear(self) -> str:
        if not linear_layers(self._model):
            raise UsageError(
                "Mirroring changes the outputs of the last layer, and "
                f"{type(self._model).__name__} has no nn.Linear. Name the submodule that gives "
                f"its outputs, as in `FaXDataModule(..., head='network')`, {_OTHER_WAY}."
            )
        return find_head(self._model).name

    def _submodule(self, name: str) -> nn.Module:
        try:
            return self._model.get_submodule(name)
        except AttributeError:
            raise self._error(name, "is no submodule of the model") from None

    def _refuse_mixed_rows(self, batch: Any, size: int) -> None:
        if shards_weights(self._trainer):
            return
        reordered = (rows.take(batch, size, torch.tensor(order)) for order in row_orders(size))
        if rows_are_mixed(self._trainer, self._first_head, size, reordered, transfer=False):
            raise UsageError(
                "Mirroring pairs the first half of a batch with the second, but `training_step` "
                f"shuffles or mixes the rows, as mixup does. Turn that off, {_OTHER_WAY}."
            )

    def _error(self, name: str, cause: str) -> UsageError:
        last_layers = list(linear_layers(self._model))[-_LISTED_LAYERS:]
        listed = ", ".join(map(repr, last_layers)) or "none"
        return UsageError(
            f"Mirroring failed: the head {name!r} {cause}. Name each submodule that gives an "
            f"output with `FaXDataModule(..., head=...)` (the last linear layers are {listed}, "
            f"and '' is the whole module), {_OTHER_WAY}."
        )


@dataclass(eq=False)
class _MirrorHook:
    """The forward hook of one head. It neither raises nor reads from the device, so ``torch.compile`` can trace it.

    Attributes:
        scale: s in focused ± s * (full - focused).
        chosen: During a step, a mask of the rows to mirror.
        has_fired: Whether it has mirrored an output with gradients in this step.
        wrong_output: Describes an output that it could not mirror.
    """

    scale: float
    chosen: Tensor | None = None
    has_fired: bool = False
    wrong_output: str | None = None

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.chosen is None:
            return None
        if not isinstance(output, Tensor) or output.shape[:1] != self.chosen.shape:
            if torch.is_grad_enabled():
                self.wrong_output = f"{describe(output)} for a batch of {len(self.chosen)} rows"
            return None
        self.has_fired = self.has_fired or output.requires_grad
        full, focused = output.to(torch.promote_types(output.dtype, torch.float32)).chunk(2)
        chosen = self.chosen.to(output.device).view(-1, *[1] * (output.ndim - 1))
        return torch.where(chosen, mirrored(full, focused, self.scale).to(output.dtype), output)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the model, such as a teacher that is made during the step, is not mirrored.
        return {"scale": self.scale}
