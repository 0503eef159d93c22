"""Mirroring inside the user's own step: a hook on the head, and the checks that it did its work."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._core import rows
from lightning_fax._core.checks import UsageError
from lightning_fax._core.mirroring import mirrored
from lightning_fax._core.paired_dropout import PairedDropout
from lightning_fax._fax.mirror_probe import MirrorStepProbe

_LISTED = 6
_OTHER_WAY = "or use `focus.Swapped`, which needs no head"


class Mirror:
    """Mirrors the heads' outputs while it is armed, which lasts for one training batch.

    Args:
        model: The module in training.
        names: The heads. With none, the last ``nn.Linear`` is taken, and the first batch shows whether that was right.
        scale: s in focused ± s * (full - focused).
        undo: Takes the hooks off again.
    """

    def __init__(self, model: nn.Module, names: Sequence[str], scale: float, undo: ExitStack) -> None:
        self._model, self._guessed, self._verified, self._trained = model, not names, False, False
        self._linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        if not names and not self._linear:
            raise UsageError(
                f"Mirroring changes the outputs of the last layer, and {type(model).__name__} has no nn.Linear. Name "
                f"the submodule that gives its outputs, as in `FaXDataModule(..., head='network')`, {_OTHER_WAY}."
            )
        self._hooks = {name: _Hook(scale) for name in names or self._linear[-1:]}
        self._trial = undo.enter_context(ExitStack())
        self._witness: MirrorStepProbe | None = None
        for name, hook in self._hooks.items():
            undo.enter_context(self._submodule(name).register_forward_hook(hook))
        self._dropout = PairedDropout(model, undo)
        torch.compiler.reset()  # a compiled model that has already run would ignore the change of hooks
        undo.callback(torch.compiler.reset)

    def arm(self, inputs: Any, alpha: float, generator: torch.Generator) -> None:
        """Mirror the coming batch, whose ``inputs`` are full and then focused. With chance alpha a pair is left out."""
        self._rows, tensor = rows.count(inputs), rows.tensors_in(inputs)[0]
        chosen = torch.rand(self._rows // 2, generator=generator, dtype=torch.float64) >= alpha
        chosen = chosen.repeat(2).to(tensor.device, non_blocking=tensor.is_cuda)
        for hook in self._hooks.values():
            hook.chosen, hook.fired, hook.misfit = chosen, False, None
        self._trained, self._dropout.rows = False, self._rows
        if not self._verified:
            self._witness = MirrorStepProbe(self._model, next(iter(self._hooks)), tensor, self._trial)

    def before_backward(self, loss: Tensor | None) -> None:
        """Check, once, that the step keeps the pairs together, and that a guessed head is the only way to the loss."""
        witness, self._witness, self._trained = self._witness, None, True
        if witness is None:
            return
        name, hook = next(iter(self._hooks.items()))
        if self._guessed and hook.fired and loss is not None and (others := witness.bypassing(loss)):
            raise self._problem(name, f"is the last nn.Linear, but the loss also takes the outputs of {others[-1]!r}")
        if witness.rows_were_mixed():
            raise UsageError(
                "Mirroring pairs the first half of a batch with the second, but `training_step` shuffles or mixes "
                f"the rows, as mixup does. Turn that off, {_OTHER_WAY}."
            )

    def disarm(self) -> None:
        """End the batch, and refuse a step that trained and was not mirrored."""
        self._trial.close()
        always = getattr(self._model, "automatic_optimization", True)  # otherwise the parts may take turns
        if not always and self._witness and self._witness.saw_gradients:  # a bare `loss.backward()` calls no hook
            self.before_backward(None)
        self._witness = self._dropout.rows = None
        for name, hook in self._hooks.items():
            hook.chosen = None
            if hook.misfit is not None:
                raise self._problem(name, f"gives {hook.misfit} for a batch of {self._rows} rows, not one row for each")
            if self._trained and not hook.fired and (always or not self._verified):
                raise self._problem(name, "was not called with gradients in `training_step`, as with `F.linear`")
        self._verified = self._verified or self._trained

    def _submodule(self, name: str) -> nn.Module:
        try:
            return self._model.get_submodule(name)
        except AttributeError:
            raise self._problem(name, "is no submodule of the model") from None

    def _problem(self, name: str, cause: str) -> UsageError:
        listed = ", ".join(map(repr, self._linear[-_LISTED:])) or "none"
        return UsageError(
            f"Mirroring failed: the head {name!r} {cause}. Name each submodule that gives an output with "
            f"`FaXDataModule(..., head=...)` (the last linear layers are {listed}), {_OTHER_WAY}."
        )


class _Hook:
    """It raises nothing and reads nothing back from the device, so ``torch.compile`` can trace it."""

    chosen: Tensor | None = None
    fired = False
    misfit: str | None = None

    def __init__(self, scale: float) -> None:
        self.scale = scale

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.chosen is None:
            return None
        if not isinstance(output, Tensor) or output.shape[:1] != self.chosen.shape:
            if torch.is_grad_enabled():
                self.misfit = (
                    f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
                )
            return None
        self.fired = self.fired or output.requires_grad
        full, focused = output.to(torch.promote_types(output.dtype, torch.float32)).chunk(2)
        chosen = self.chosen.to(output.device).view(-1, *[1] * (output.ndim - 1))
        return torch.where(chosen, mirrored(full, focused, self.scale).to(output.dtype), output)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model, such as a teacher that is made in mid-step, is never armed."""
        return {"scale": self.scale}
