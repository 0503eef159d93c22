"""Getting the logits of one batch: from the module's own step if it has one, and else from a plain call."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._data import fields
from lightning_fax._data.outputs import PASS_FORWARD, Outputs, by_class, logits_field
from lightning_fax._data.targets import Targets
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import HeadLayer
from lightning_fax._model.logit_source import NoLogits
from lightning_fax._model.quiet import QuietTrainer
from lightning_fax._model.step_logits import StepLogits
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import overrides


class Caller:
    """Calls a model that is attached to a ``QuietTrainer``.

    A step that fails on the first batch of a pass is given up with a warning, and the model is called in its place.

    Args:
        trainer: What the model is attached to.
        layout: Where the batches keep what.
        head: The layer whose features are wanted, if any.
        forward: The user's function from the model and a batch to the logits, which takes the place of the step.
        changes: Removes the hooks when it closes.

    Attributes:
        step: What is known of the module's own step.
    """

    def __init__(
        self,
        trainer: QuietTrainer,
        layout: fields.Layout,
        head: HeadLayer | None,
        forward: Callable[..., Any] | None,
        changes: Changes,
    ) -> None:
        self.step = StepLogits(trainer.model, head, changes)
        self._plain_call = StepLogits(trainer.model, head, changes)
        self._trainer = trainer
        self._layout = layout
        self._head = head
        self._forward = forward
        self._changes = changes
        self._stage: str | None = None  # "validation" or "test", or None for a plain call

    def start_pass(self, batches: Iterable[Any]) -> None:
        """Choose the step for a pass, and run its start hooks."""
        self._trainer.batches = batches
        module = self._trainer.lightning_module
        stages = [stage for stage in ("validation", "test") if overrides(module, f"{stage}_step")]
        if stages and self._forward is None:
            self._stage = stages[0]
            try:
                self._trainer.run_start_hooks(self._stage, self._changes)
            except Exception as error:
                self._give_up_step(error)

    def outputs(self, batch: Any, targets: Targets, index: int) -> Outputs:
        """Return the model's outputs for the batch with this index in its pass."""
        with self._trainer.precision_plugin.forward_context():
            if self._stage:
                try:
                    return self._by_step(batch, targets, index)
                except Exception as error:
                    if index > 0:
                        raise
                    self._give_up_step(error)
            return self._by_call(batch, targets)

    def _by_step(self, batch: Any, targets: Targets, index: int) -> Outputs:
        module = self._trainer.lightning_module
        shown = self._layout.dropped(batch)
        start_hook = f"on_{self._stage}_batch_start"
        prepares = overrides(module, start_hook)
        returned = None
        try:
            if prepares:
                _call_hook(module, start_hook, [shown], index)
            self.step.start(self._layout.targets(batch), targets.labels, targets.task)
            returned = _call_hook(module, f"{self._stage}_step", [shown], index)
            return self.step.finish(returned)
        finally:
            self.step.stop()
            if prepares:  # the end hook may undo what the start hook did
                with suppress(Exception):
                    _call_hook(module, f"on_{self._stage}_batch_end", [returned, shown], index)

    def _by_call(self, batch: Any, targets: Targets) -> Outputs:
        if self._head:
            self._plain_call.start(None, targets.labels, targets.task)
        if self._forward:
            output = self._forward(self._trainer.model, self._layout.dropped(batch))
        else:
            output = call_on_inputs(self._trainer.model, batch, self._layout)
        logits = by_class(output, len(targets))
        if not self._head:
            return Outputs.of(targets, logits)
        try:
            return self._plain_call.finish({"logits": logits_field(output)})
        except NoLogits as error:
            raise self._head.not_called() from error

    def _give_up_step(self, error: Exception) -> None:
        # A plain call would not get round these errors.
        is_lasting = isinstance(error, UsageError | torch.OutOfMemoryError)
        if is_lasting and not isinstance(error, NoLogits):
            raise error
        warnings.warn(
            f"`{self._stage}_step` could not be used ({type(error).__name__}: {error}). The "
            "model is called on the inputs alone, and nothing checked that your step does the "
            f"same. {PASS_FORWARD}",
            stacklevel=5,
        )
        self._stage = None


def _call_hook(module: nn.Module, name: str, leading: list[Any], index: int) -> Any:
    """Call a hook with the batch's index if it takes one, as Lightning does, and with the loader's if it needs that."""
    hook = getattr(module, name)
    signature = inspect.signature(hook)
    for indices in ((index,), (), (index, 0)):
        with suppress(TypeError):
            signature.bind(*leading, *indices)
            break
    return hook(*leading, *indices)


def call_on_inputs(model: nn.Module, batch: Any, layout: fields.Layout) -> Any:
    is_scripted = isinstance(model, torch.jit.ScriptModule)
    signature = inspect.signature(model.__call__ if is_scripted else model.forward)
    args, kwargs = _arguments(signature, batch, layout.resolved(batch))
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(
            f"The model cannot be called on the inputs alone ({error}). {PASS_FORWARD}"
        ) from error
    try:
        return model(*args, **kwargs)
    except NotImplementedError as error:
        raise UsageError(f"The model cannot be called ({error}). {PASS_FORWARD}") from error
    except RuntimeError as error:
        error.add_note(
            "The model was called on the inputs alone. Does it need more of the batch? "
            f"{PASS_FORWARD}"
        )
        raise


def _arguments(
    signature: inspect.Signature, batch: Any, layout: fields.Layout
) -> tuple[list[Any], dict[str, Any]]:
    """Return the input field, and the batch's other fields that the model names, such as a mask.

    A model that takes ``**kwargs`` also gets every field with one value for each token, as a tokenizer gives them.
    """
    inputs = layout.inputs(batch)
    names = list(signature.parameters)
    by_keyword = [p.kind is p.VAR_KEYWORD for p in signature.parameters.values()]
    only_keywords = by_keyword == [True]
    if isinstance(inputs, Mapping) and names and (names[0] in inputs or only_keywords):
        return [], dict(inputs)

    if any(by_keyword) and isinstance(batch, Mapping) and isinstance(inputs, Tensor):
        names += [
            name for name in batch if getattr(batch[name], "shape", None) == inputs.shape[:2]
        ]
    taken = layout.input_key, *layout.target_keys, *layout.drop_keys
    others = {
        name: fields.get(batch, name)
        for name in names[1:]
        if fields.has(batch, name) and name not in taken
    }
    if only_keywords:
        return [], {str(layout.input_key): inputs, **others}
    return [inputs], others
