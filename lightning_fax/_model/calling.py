"""Getting the logits of one batch: from the module's own step if it has one, and else from a plain call."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._data import fields
from lightning_fax._data.output_kind import OutputKind
from lightning_fax._data.outputs import PASS_FORWARD, Outputs, by_class, logits_field
from lightning_fax._data.targets import Targets
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import HeadLayer
from lightning_fax._model.logit_source import NoLogits
from lightning_fax._model.quiet import QuietTrainer
from lightning_fax._model.step_logits import StepLogits, traced_kind
from lightning_fax._model.trace import OriginTrace
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import overrides


class Caller:
    """Calls a model that is attached to a ``QuietTrainer``.

    A step that fails on the first batch of a pass is given up. ``validation_step`` then takes the place of
    ``test_step``, and a plain call that of the last step.

    Args:
        trainer: What the model is attached to.
        layout: Where the batches keep what.
        head: The layer whose features are wanted, if any.
        forward: The user's function from the model and a batch to the logits, which takes the place of the step.
        changes: Removes the hooks when it closes.
        test: Whether to run ``test_step`` and the test hooks, where the module has that step.

    Attributes:
        step: What is known of the module's own step.
        failure: Why a plain call has taken the place of the step in this pass, if that raised an error of its own.
    """

    def __init__(
        self,
        trainer: QuietTrainer,
        layout: fields.Layout,
        head: HeadLayer | None,
        forward: Callable[..., Any] | None,
        changes: Changes,
        test: bool = False,
    ) -> None:
        self.step = StepLogits(trainer.model, head, changes)
        self._plain_call = StepLogits(trainer.model, head, changes)
        self.failure: str | None = None
        self._trainer = trainer
        self._layout = layout
        self._head = head
        self._forward = forward
        self._changes = changes
        module = trainer.lightning_module
        stages = ("test", "validation") if test else ("validation", "test")
        own = [stage for stage in stages if forward is None and overrides(module, f"{stage}_step")]
        self._stages = own if test else own[:1]
        self._stage: str | None = None  # "validation" or "test", or None for a plain call
        self._traced_call = False
        self._call_kind: OutputKind | None = None

    @property
    def kind(self) -> OutputKind | None:
        """How the model's outputs become logits, or None if the trace of the first batch could not tell."""
        return self.step.kind if self._stage else self._plain_call.kind or self._call_kind

    def start_pass(self, batches: Iterable[Any]) -> None:
        """Choose the step for a pass, and run its start hooks."""
        self._trainer.batches = batches
        self.failure = None
        self._start(self._stages[0] if self._stages else None)

    def outputs(self, batch: Any, targets: Targets, index: int) -> Outputs:
        """Return the model's outputs for the batch with this index in its pass."""
        with self._trainer.precision_plugin.forward_context():
            while self._stage:
                try:
                    return self._by_step(batch, targets, index)
                except Exception as error:
                    if index > 0:
                        raise
                    self.give_up_step(error)
            try:
                return self._by_call(batch, targets)
            except Exception as error:
                if self.failure:
                    raise UsageError(f"{self.failure} {PASS_FORWARD}") from error
                raise

    def _start(self, stage: str | None) -> None:
        self._stage = stage
        self._trainer.show_stage(stage)
        if stage:
            try:
                self._trainer.run_start_hooks(stage, self._changes)
            except Exception as error:
                self.give_up_step(error)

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
        model = self._trainer.model
        with Changes() as tracing:
            trace = None
            if self._head:
                self._plain_call.start(None, targets.labels, targets.task)
            elif not self._traced_call:
                trace = OriginTrace(model, tracing, None, targets)
            if self._forward:
                output = self._forward(model, self._layout.dropped(batch))
            else:
                output = call_on_inputs(model, batch, self._layout)
        outputs = Outputs.of(targets, by_class(output, len(targets)))
        if trace:
            self._traced_call = True
            squashed = trace.is_squashed(trace.origin(logits_field(output)))
            self._call_kind = None if squashed is None else traced_kind(outputs, squashed)
        if not self._head:
            return outputs
        try:
            return self._plain_call.finish({"logits": logits_field(output)})
        except NoLogits as error:
            raise self._head.not_called() from error

    def give_up_step(self, error: Exception) -> None:
        """Go on in the next way of calling the model, or raise the error if that cannot help."""
        # No other way of calling the model would get round these errors.
        is_lasting = isinstance(error, UsageError | torch.OutOfMemoryError)
        if is_lasting and not isinstance(error, NoLogits):
            raise error
        problem = f"`{self._stage}_step` could not be used ({type(error).__name__}: {error})."
        if self._stage == "test" and len(self._stages) > 1:
            warnings.warn(f"{problem} The test data goes through `validation_step`.", stacklevel=5)
            # A second swap would take the averaged weights out again.
            self._trainer.started = self._trainer.has_swapped
            self._start("validation")
            return
        if isinstance(error, NoLogits):
            warn_of_plain_call(problem)
        else:
            self.failure = problem
        self._start(None)


def warn_of_plain_call(problem: str) -> None:
    warnings.warn(
        f"{problem} The model is called on the inputs alone, and nothing checked that your step "
        f"does the same. {PASS_FORWARD}",
        stacklevel=6,
    )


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


def takes_as_keywords(signature: inspect.Signature, inputs: Mapping[str, Any]) -> bool:
    """Return whether a mapping holds a model's arguments, and is not its first argument."""
    first = next(iter(signature.parameters.values()), None)
    return first is not None and (first.name in inputs or first.kind is first.VAR_KEYWORD)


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
    if isinstance(inputs, Mapping) and takes_as_keywords(signature, inputs):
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
