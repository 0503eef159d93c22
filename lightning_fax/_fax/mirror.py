"""Mirroring inside the user's own training step: a hook on the head, and the checks that it did its work."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_fax._data import rows
from lightning_fax._data.logits import logits_field, same_predictions
from lightning_fax._model.mirroring import mirrored
from lightning_fax._model.paired_randomness import PairedRandomness
from lightning_fax._model.step_checks import row_orders, rows_are_mixed, shards_weights, upstream
from lightning_fax._util.checks import UsageError

_LISTED = 6
_OTHER_WAY = "or use `focus.Swapped`, which needs no head"
_LOSSES = (F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits, F.binary_cross_entropy)


class Mirror:
    """Mirrors the outputs of the heads between ``start_batch`` and ``end_batch``.

    Args:
        trainer: The Trainer of the running fit.
        names: The heads. With none, the last ``nn.Linear`` is taken, and the first batch shows whether that was right.
        scale: s in focused ± s * (full - focused).
        undo: Removes the hooks when it closes.
    """

    def __init__(
        self, trainer: Trainer, names: Sequence[str], scale: float, undo: ExitStack
    ) -> None:
        model = self._model = trainer.lightning_module
        self._trainer, self._guessed, self._verified, self._trained = (
            trainer,
            not names,
            False,
            False,
        )
        self._linear = [
            name for name, module in model.named_modules() if isinstance(module, nn.Linear)
        ]
        if not names and not self._linear:
            raise UsageError(
                f"Mirroring changes the outputs of the last layer, and {type(model).__name__} has no nn.Linear. Name "
                f"the submodule that gives its outputs, as in `FaXDataModule(..., head='network')`, {_OTHER_WAY}."
            )
        self._hooks = {name: _MirrorHook(scale) for name in names or self._linear[-1:]}
        self._first_head = next(iter(self._hooks))
        self._during_batch = undo.enter_context(ExitStack())
        self._recorder: _OutputRecorder | None = None
        for name, hook in self._hooks.items():
            undo.enter_context(self._submodule(name).register_forward_hook(hook))
        torch.compiler.reset()  # a compiled model that has already run would ignore the change of hooks
        undo.callback(torch.compiler.reset)

    def start_batch(
        self, batch: Any, inputs: Any, alpha: float, generator: torch.Generator
    ) -> None:
        """Mirror the coming batch, whose ``inputs`` are full and then focused. With chance alpha a pair is left out."""
        self._rows, self._trained, tensor = rows.count(inputs), False, rows.tensors_in(inputs)[0]
        if not self._verified:
            self._refuse_mixed_rows(batch)
        chosen = torch.rand(self._rows // 2, generator=generator, dtype=torch.float64) >= alpha
        chosen = chosen.repeat(2).to(tensor.device, non_blocking=tensor.is_cuda)
        for hook in self._hooks.values():
            hook.chosen, hook.fired, hook.wrong_output = chosen, False, None
        self._during_batch.enter_context(PairedRandomness(self._rows))
        if not self._verified:
            self._recorder = _OutputRecorder(self._model, self._first_head, self._during_batch)

    def before_backward(self, loss: Tensor | None) -> None:
        """Check, on the first batch, that a guessed head gives the model's output and is the only way to the loss."""
        recorder, self._recorder, self._trained = self._recorder, None, True
        if (
            recorder is None
            or loss is None
            or not (self._guessed and self._hooks[self._first_head].fired)
        ):
            return
        if others := recorder.layers_around_head(loss):
            cause = f"is the last nn.Linear, but the loss also takes the outputs of {others[-1]!r}"
            raise self._problem(self._first_head, cause)
        if recorder.head_is_hidden_layer():
            cause = "is the last nn.Linear, but it is a hidden layer: it does not give the classes that the model predicts"
            raise self._problem(self._first_head, cause)

    def end_batch(self) -> None:
        """Stop mirroring, and refuse a step that trained and was not mirrored."""
        self._during_batch.close()
        automatic = self._model.automatic_optimization  # otherwise the heads may take turns
        if (
            not automatic and self._recorder and self._recorder.saw_gradients
        ):  # a bare `loss.backward()` calls no hook
            self.before_backward(None)
        self._recorder = None
        for name, hook in self._hooks.items():
            hook.chosen = None
            if hook.wrong_output is not None:
                cause = f"gives {hook.wrong_output} for a batch of {self._rows} rows, not one row for each"
                raise self._problem(name, cause)
            if self._trained and not hook.fired and (automatic or not self._verified):
                raise self._problem(
                    name, "was not called with gradients in `training_step`, as with `F.linear`"
                )
        self._verified = self._verified or self._trained

    def _refuse_mixed_rows(self, batch: Any) -> None:
        reordered = (
            rows.take(batch, self._rows, torch.tensor(order)) for order in row_orders(self._rows)
        )
        trainer, head = self._trainer, self._submodule(self._first_head)
        if not shards_weights(trainer) and rows_are_mixed(
            trainer, head, self._rows, reordered, transfer=False
        ):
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
            f"Mirroring failed: the head {name!r} {cause}. Name each submodule that gives an output with "
            f"`FaXDataModule(..., head=...)` (the last linear layers are {listed}, and '' is the whole module), "
            f"{_OTHER_WAY}."
        )


class _MirrorHook:
    """It raises nothing and reads nothing back from the device, so ``torch.compile`` can trace it."""

    chosen: Tensor | None = None
    fired = False
    wrong_output: str | None = None

    def __init__(self, scale: float) -> None:
        self.scale = scale

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.chosen is None:
            return None
        is_tensor = isinstance(output, Tensor)
        if not is_tensor or output.shape[:1] != self.chosen.shape:
            if torch.is_grad_enabled():
                self.wrong_output = (
                    f"shape {tuple(output.shape)}" if is_tensor else f"a {type(output).__name__}"
                )
            return None
        self.fired = self.fired or output.requires_grad
        full, focused = output.to(torch.promote_types(output.dtype, torch.float32)).chunk(2)
        chosen = self.chosen.to(output.device).view(-1, *[1] * (output.ndim - 1))
        return torch.where(chosen, mirrored(full, focused, self.scale).to(output.dtype), output)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model, such as a teacher that is made in mid-step, is not mirrored."""
        return {"scale": self.scale}


class _OutputRecorder(TorchFunctionMode):
    """Records, for one step, where each layer's output lies in autograd's graph, and what is taken for logits."""

    def __init__(self, model: nn.Module, head: str, undo: ExitStack) -> None:
        super().__init__()
        self._head, self._modules = head, dict(model.named_modules())
        self._nodes: list[tuple[str, Any]] = []  # of the layers that have weights of their own
        self._head_outputs: list[Tensor] = []
        self._later_outputs: list[Tensor] = []  # of the modules that end after the head
        self._loss_inputs: list[Tensor] = []
        for name, module in self._modules.items():
            has_weights = next(module.parameters(), None) is not None
            if (name == head or has_weights) and not isinstance(
                module, torch.jit.ScriptModule
            ):  # it takes no hooks
                undo.enter_context(
                    module.register_forward_hook(_UncopiedHook(partial(self._record, name)))
                )
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(self)

    @property
    def saw_gradients(self) -> bool:
        return any(node is not None for _, node in self._nodes)

    def layers_around_head(self, loss: Tensor) -> list[str]:
        """Return the layers that reach ``loss`` without passing the head, and the linear ones that follow it.

        One that feeds the head may, as under a penalty on the features, unless more layers follow the head.
        """
        heads = self._head_nodes()
        before, reached = upstream(heads), upstream([loss.grad_fn], heads)
        layers = [(name, node) for name, node in self._nodes if node in reached]
        after = {node for _, node in layers if node not in before and heads & upstream([node])}
        around = [
            name for name, node in layers if node not in after and (after or node not in before)
        ]
        return around + [
            name
            for name, node in layers
            if node in after and isinstance(self._modules[name], nn.Linear)
        ]

    def head_is_hidden_layer(self) -> bool:
        """Return whether the step's logits, which the loss takes or else the last module gives, are not the head's.

        A margin, a prior or a norm layer after the head may change the predictions. Another weight matrix may not.
        """
        heads, own = self._head_nodes(), self._head_outputs[-1]
        losses, outputs = (
            [
                found
                for found in kind
                if found.shape[:1] == own.shape[:1] and heads & upstream([found.grad_fn])
            ]
            for kind in (self._loss_inputs, self._later_outputs)
        )
        logits, width = losses or outputs[-1:], own.shape[-1]
        if not logits:
            return False
        if not any(width in (found.shape[1:] or (1,)) for found in logits):
            return True
        if own.ndim > 2 or width == 1 or any(same_predictions(own, found) for found in logits):
            return False
        later = (
            name for name, node in self._nodes if node not in heads and heads & upstream([node])
        )
        return any(
            weight.ndim > 1
            for name in later
            for weight in self._modules[name].parameters(recurse=False)
        )

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _LOSSES and args:
            self._loss_inputs.append(args[0])
        return func(*args, **(kwargs or {}))

    def _head_nodes(self) -> set[Any]:
        return {node for name, node in self._nodes if name == self._head}

    def _record(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if name == self._head or next(module.parameters(recurse=False), None) is not None:
            self._nodes.append((name, getattr(output, "grad_fn", None)))
        if isinstance(values := logits_field(output), Tensor) and values.requires_grad:
            if name == self._head:
                self._head_outputs.append(values)
            elif self._head_outputs:
                self._later_outputs.append(values)


class _UncopiedHook:
    """A hook whose copies do nothing, since the step may copy a layer."""

    def __init__(self, function: Any = None) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        if self._function:
            self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _UncopiedHook, ()
