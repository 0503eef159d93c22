"""Finding the network to export in a user's own LightningModule, by watching its validation step."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._commands.export_formats import Inputs
from lightning_fax._data.outputs import logits_field
from lightning_fax._data.rows import tensors_in
from lightning_fax._model.agreement import close
from lightning_fax._model.changes import Changes
from lightning_fax._model.collector import Batch
from lightning_fax._model.runner import Runner
from lightning_fax._model.trace import Invocation, record_arguments
from lightning_fax._util.checks import UsageError

_BATCHES = 2  # the first is traced, and all check the exported file


class CalledNetwork(nn.Module):
    """Calls a module as the validation step did, with new tensors in the place of those that ``names`` lists."""

    def __init__(self, call: Invocation, names: list[str]) -> None:
        super().__init__()
        self.module = call.module
        self._positional = _positional_by_name(call)
        self._keywords = call.kwargs
        self._names = names

    def forward(self, *inputs: Tensor) -> Tensor:
        given = dict(zip(self._names, inputs, strict=True))
        # The labels are none of the inputs, so the module gets None for them.
        args, kwargs = (
            _replaced(arguments, lambda name, _: given.get(name))
            for arguments in (self._positional, self._keywords)
        )
        logits = logits_field(self.module(*args.values(), **kwargs))
        return logits.reshape(inputs[0].shape[0], -1)


def find_network(runner: Runner, loader: Any) -> tuple[CalledNetwork, list[Inputs]]:
    """Return what computes the validation step's logits, and its inputs for the first batches.

    That is the model's ``forward``, or else a direct submodule that gets the batch's own fields.
    """
    calls = []
    examples = []
    with Changes() as changes:
        recorded = record_arguments([runner.model, *runner.model.children()], changes)
        for batch in runner.run(itertools.islice(loader, _BATCHES), scored=True):
            call, inputs = _call_behind(batch, recorded, runner)
            calls.append(call)
            examples.append(inputs)
            recorded.clear()

    network = CalledNetwork(calls[0], list(examples[0]))
    for call, inputs in zip(calls, examples, strict=True):
        if not _repeats(network, inputs, call):
            raise UsageError(
                f"{type(call.module).__name__} does not give the same logits again from its "
                f"inputs ({', '.join(inputs)}) alone. Its `forward` must need no labels, and draw "
                "no random numbers."
            )
    return network, examples


def _call_behind(
    batch: Batch, calls: list[Invocation], runner: Runner
) -> tuple[Invocation, Inputs]:
    """Return the outermost call that gave a batch's logits, and its tensors other than the labels."""
    labels = runner.layout.targets(batch.data)
    fields = tensors_in(batch.data)
    outputs = batch.outputs
    logits: Any = outputs.given
    for call in reversed(calls):  # the outermost call ends last
        # A single logit l has become (0, l) in the batch's outputs.
        if not (_same_values(call.logits, logits) or _same_values(call.logits, logits[:, 1:])):
            continue
        tensors: Inputs = {}
        _replaced({**_positional_by_name(call), **call.kwargs}, tensors.setdefault)
        inputs = {name: tensor for name, tensor in tensors.items() if not close(tensor, labels)}
        if not inputs:
            continue

        computed = [
            name
            for name, tensor in inputs.items()
            if not any(_same_values(tensor, field) for field in fields)
        ]
        if not computed:
            return call, inputs
        if call.module is runner.model:
            raise UsageError(
                f"The validation step computes `{computed[0]}` before it calls `forward`, and the "
                "exported file would not. Move that computation into `forward`."
            )
    raise UsageError(
        f"No single call in the validation step of {type(runner.model).__name__} goes from the "
        "inputs to the logits. Put all of that into its `forward`, and call it from the step."
    )


@torch.no_grad()
def _repeats(network: CalledNetwork, inputs: Inputs, call: Invocation) -> bool:
    """Return whether the network gives a call's logits again from its inputs alone."""
    try:
        return _same_values(call.logits, network(*map(torch.clone, inputs.values())))
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def _positional_by_name(call: Invocation) -> dict[str, Any]:
    """Return a call's positional arguments under the names of their parameters, or else as "input_0" and so on."""
    parameters = inspect.signature(call.module.forward).parameters.values()
    names = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    names += [f"input_{place}" for place in range(len(names), len(call.args))]
    return dict(zip(names, call.args, strict=False))


def _replaced(value: Any, replace: Callable[[str, Tensor], Any], name: str = "") -> Any:
    """Return ``value`` with each tensor replaced, at any depth. A tensor is named by the keys that lead to it."""
    if isinstance(value, Mapping):
        return {
            key: _replaced(part, replace, f"{name}_{key}" if name else key)
            for key, part in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(_replaced(part, replace, f"{name}_{k}") for k, part in enumerate(value))
    return replace(name, value) if isinstance(value, Tensor) else value


def _same_values(found: Tensor | None, expected: Tensor) -> bool:
    """Return whether two tensors hold the same values, in whatever shape and type."""
    return found is not None and close(found.flatten(), expected.flatten())
