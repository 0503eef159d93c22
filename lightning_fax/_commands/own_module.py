"""Finding the network to export in a user's own LightningModule, by watching its validation step."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_fax._data import rows
from lightning_fax._data.logits import logits_field
from lightning_fax._model.changes import Changes
from lightning_fax._model.runner import Read, Runner
from lightning_fax._util.checks import UsageError

_BATCHES = 2  # the first is traced, and all check the exported file


class _Call(NamedTuple):
    module: nn.Module
    args: dict[str, Any]
    kwargs: dict[str, Any]
    output: Any


class CalledNetwork(nn.Module):
    """Calls a module as the validation step did, with new tensors in the place of those that the step passed."""

    def __init__(self, call: _Call, names: list[str]) -> None:
        super().__init__()
        self.module, self._arguments, self._names = call.module, (call.args, call.kwargs), names

    def forward(self, *inputs: Tensor) -> Tensor:
        given = dict(zip(self._names, inputs, strict=True))
        args, kwargs = (
            _replaced(part, lambda name, _: given.get(name)) for part in self._arguments
        )
        return logits_field(self.module(*args.values(), **kwargs)).reshape(inputs[0].shape[0], -1)


def find_network(runner: Runner, loader: Any) -> tuple[CalledNetwork, list[dict[str, Tensor]]]:
    """Return what computes the validation step's logits, and its inputs for the first batches, by name.

    That is the model's ``forward``, or else a direct submodule that gets the batch's own fields. The labels are left
    out of the inputs.
    """
    calls: list[_Call] = []
    found: list[tuple[_Call, dict[str, Tensor]]] = []
    with Changes() as changes:
        for module in (runner.model, *runner.model.children()):
            changes.set(module, "forward", _recording(module, calls))
        for read in runner.read(itertools.islice(loader, _BATCHES), keep_ignored=True):
            found.append(_call_behind(read, calls, runner))
            calls.clear()
    network = CalledNetwork(found[0][0], list(found[0][1]))
    for call, inputs in found:
        try:
            with torch.no_grad():
                repeated = _are_equal(
                    network(*map(torch.clone, inputs.values())), logits_field(call.output)
                )
        except (AttributeError, RuntimeError, TypeError, ValueError):
            repeated = False
        if not repeated:
            raise UsageError(
                f"{type(call.module).__name__} does not give the same logits again from its inputs "
                f"({', '.join(inputs)}) alone. Its `forward` must need no labels, and draw no random numbers."
            )
    return network, [inputs for _, inputs in found]


def _recording(module: nn.Module, calls: list[_Call]) -> Callable[..., Any]:
    """A forward hook would miss a step that calls ``self.forward(x)``."""
    forward = module.forward
    parameters = inspect.signature(forward).parameters.values()
    named = [
        parameter.name
        for parameter in parameters
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]

    @wraps(forward)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        positional = {
            named[k] if k < len(named) else f"input_{k}": value for k, value in enumerate(args)
        }
        before = [
            _replaced(part, lambda _, tensor: tensor.clone()) for part in (positional, kwargs)
        ]
        output = forward(*args, **kwargs)
        logits = logits_field(output)
        calls.append(
            _Call(
                module,
                before[0],
                before[1],
                logits.clone() if isinstance(logits, Tensor) else None,
            )
        )
        return output

    return recorded


def _call_behind(
    read: Read, calls: list[_Call], runner: Runner
) -> tuple[_Call, dict[str, Tensor]]:
    labels = runner.layout.targets(read.batch)
    in_batch = rows.tensors_in(read.batch)
    for call in reversed(calls):  # the outermost call ends last
        inputs: dict[str, Tensor] = {}
        _replaced({**call.args, **call.kwargs}, inputs.setdefault)
        inputs = {
            name: x
            for name, x in inputs.items()
            if not (x.shape == labels.shape and _are_equal(x, labels))
        }
        forms = (
            read.logits,
            read.logits.sigmoid() if runner.gives_probabilities else read.logits[:, 1:],
        )
        if not inputs or not any(_are_equal(call.output, logits) for logits in forms):
            continue
        changed = [
            name
            for name, x in inputs.items()
            if not any(_are_equal(x, field) for field in in_batch)
        ]
        if changed and call.module is runner.model:
            warnings.warn(
                f"The validation step computes `{changed[0]}` before it calls `forward`. The exported file does not, "
                "so its callers must. To export that part too, move it into `forward`.",
                stacklevel=1,
            )
        if not changed or call.module is runner.model:
            return call, inputs
    raise UsageError(
        f"No single call in the validation step of {type(runner.model).__name__} goes from the inputs to the logits. "
        "Put all of that into its `forward`, and call it from the step."
    )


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


def _are_equal(left: Tensor | None, right: Tensor) -> bool:
    """Whether the values are the same, in any shape and type."""
    if left is None or left.numel() != right.numel():
        return False
    return torch.allclose(
        left.flatten().double(), right.flatten().double(), atol=1e-5, equal_nan=True
    )
