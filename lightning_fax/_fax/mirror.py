"""Mirroring inside the user's own step: a hook on the head, and the checks that it did its work."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._core import rows
from lightning_fax._core.checks import UsageError
from lightning_fax._core.mirroring import mirrored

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
        self._model, self._guessed, self._verified = model, not names, False
        self._linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        if not names and not self._linear:
            raise UsageError(
                f"Mirroring changes the outputs of the last layer, and {type(model).__name__} has no nn.Linear. Name "
                f"the submodule that gives its outputs, as in `FaXDataModule(..., head='network')`, {_OTHER_WAY}."
            )
        self._hooks = {name: _Hook(scale) for name in names or self._linear[-1:]}
        self._trial, self._witness = undo.enter_context(ExitStack()), _Witness()
        for name, hook in self._hooks.items():
            undo.enter_context(self._submodule(name).register_forward_hook(hook))
        torch.compiler.reset()  # a compiled model that has already run would ignore the change of hooks
        undo.callback(torch.compiler.reset)

    def arm(self, inputs: Any, alpha: float, generator: torch.Generator) -> None:
        """Mirror the coming batch, whose ``inputs`` are full and then focused. With chance alpha a pair is left out."""
        self._rows, tensor = rows.count(inputs), rows.tensors_in(inputs)[0]
        chosen = torch.rand(self._rows // 2, generator=generator, dtype=torch.float64) >= alpha
        chosen = chosen.repeat(2).to(tensor.device, non_blocking=tensor.is_cuda)
        for hook in self._hooks.values():
            hook.chosen, hook.fired, hook.misfit = chosen, False, None
        if not self._verified:
            self._witness.watch(self._model, tensor, self._trial)

    def disarm(self, trained: bool) -> None:
        """End the batch, and refuse a step that was not mirrored. ``trained`` says whether it ran a backward pass."""
        self._trial.close()
        for name, hook in self._hooks.items():
            hook.chosen = None
            if hook.misfit is not None:
                raise self._problem(name, f"gives {hook.misfit} for a batch of {self._rows} rows, not one row for each")
        if trained and not self._verified:
            self._verify()
            self._verified = True

    def _verify(self) -> None:
        for name, hook in self._hooks.items():
            if not hook.fired:
                raise self._problem(name, "was not called in `training_step`, as with `F.linear(x, head.weight)`")
            if self._guessed and self._witness.last_linear is not self._submodule(name):
                raise self._problem(name, "is the last nn.Linear by definition, but another one runs after it")
        if self._witness.rows_were_mixed():
            raise UsageError(
                "Mirroring pairs the first half of a batch with the second, but `training_step` shuffles or mixes "
                f"the rows, as mixup does. Turn that off, {_OTHER_WAY}."
            )

    def _submodule(self, name: str) -> nn.Module:
        try:
            return self._model.get_submodule(name)
        except AttributeError:
            raise self._problem(name, "is no submodule of the model") from None

    def _problem(self, name: str, cause: str) -> UsageError:
        listed = ", ".join(map(repr, self._linear[-_LISTED:])) or "none"
        return UsageError(
            f"Mirroring failed: the head {name!r} {cause}. Name the submodule that gives the model's outputs with "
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
            self.misfit = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            return None
        self.fired = True
        full, focused = output.to(torch.promote_types(output.dtype, torch.float32)).chunk(2)
        chosen = self.chosen.to(output.device).view(-1, *[1] * (output.ndim - 1))
        return torch.where(chosen, mirrored(full, focused, self.scale).to(output.dtype), output)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model, such as a teacher that is made in mid-step, is never armed."""
        return {"scale": self.scale}


class _Witness:
    """Sees, for one batch, which linear layer runs last and what the first layer gets."""

    def __init__(self) -> None:
        self.last_linear: nn.Module | None = None
        self._given: Tensor | None = None
        self._got: Tensor | None = None

    def watch(self, model: nn.Module, inputs: Tensor, undo: ExitStack) -> None:
        self._given, self._got = inputs.detach().clone(), None
        undo.callback(torch.compiler.reset)
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                undo.enter_context(module.register_forward_pre_hook(self._see))

    def _see(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if isinstance(module, nn.Linear):
            self.last_linear = module
        fresh = self._got is None and self._given is not None and args and isinstance(args[0], Tensor)
        if fresh and args[0].shape == self._given.shape and not any(True for _ in module.children()):  # type: ignore[union-attr]
            self._got = args[0].detach().clone()

    def rows_were_mixed(self) -> bool:
        """Whether the first layer's rows are blends of the batch's, other than of each row with itself alone."""
        pair, self._given, self._got = (self._given, self._got), None, None
        if pair[0] is None or pair[1] is None:
            return False
        given, got = (tensor.reshape(len(tensor), -1)[:, :4096].cpu().double().nan_to_num() for tensor in pair)  # type: ignore[union-attr]
        tolerance = 1e-3 * got.square().sum(1)
        remains = got - _along(got, given)
        if (remains.square().sum(1) <= tolerance).float().mean() > 0.5:
            return False
        # Take each row's own direction out of every candidate partner, and see whether one explains what remains.
        lengths, overlaps = given.square().sum(1), given @ given.T
        apart = (lengths - overlaps.square() / lengths[:, None].clamp_min(1e-30)).clamp_min(1e-9 * lengths + 1e-30)
        explained = ((remains @ given.T).square() / apart).amax(1)
        return given.shape[1] > 5 and bool((explained > 0.9999 * remains.square().sum(1)).float().mean() > 0.5)


def _along(vectors: Tensor, directions: Tensor) -> Tensor:
    shares = (vectors * directions).sum(1) / directions.square().sum(1).clamp_min(1e-30)
    return shares[:, None] * directions
