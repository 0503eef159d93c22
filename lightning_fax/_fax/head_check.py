"""Tells from the trace of one training step whether the last ``nn.Linear`` really is the model's head."""

from collections.abc import Iterable

from torch import Tensor, nn

from lightning_fax._model.agreement import same_classes
from lightning_fax._model.head_layer import is_linear
from lightning_fax._model.trace import Seen, Trace, upstream


def why_not_head(trace: Trace, head: nn.Module, loss: Tensor) -> str | None:
    """Return why mirroring the outputs of ``head`` would not mirror the loss, or None if it would."""
    bypassing = _layers_beside(trace, head, loss)
    if bypassing:
        return f"the loss also takes the outputs of {bypassing[-1].name!r}"
    if _is_hidden_layer(trace, head):
        return "it is a hidden layer: it does not give the classes that the model predicts"
    return None


def _layers_beside(trace: Trace, head: nn.Module, loss: Tensor) -> list[Seen]:
    """Return the layers that reach ``loss`` without passing the head, and then the linear ones that follow it."""
    head_nodes = {call.node for call in trace.calls_of(head)}
    reaching = upstream([loss.grad_fn], stops=head_nodes)
    layers = [call for call in trace.calls if call.node in reaching and _own_weights(call)]
    feeding = upstream(head_nodes)
    following = [call for call in _after(head_nodes, layers) if call.node not in feeding]
    # A layer that feeds the head may also reach the loss, as under a penalty on the features. But
    # if more layers follow the head, that path is a skip connection around it.
    allowed = {call.node for call in following} or feeding
    bypassing = [call for call in layers if call.node not in allowed]
    return bypassing + [call for call in following if is_linear(call.module)]


def _is_hidden_layer(trace: Trace, head: nn.Module) -> bool:
    """Return whether the step's logits, which the loss takes or else the last module gives, are not the head's."""
    head_nodes = {call.node for call in trace.calls_of(head)}
    own = _with_gradients(trace.calls_of(head))[-1]

    def derived(calls: Iterable[Seen]) -> list[Tensor]:
        return [
            values
            for values in _with_gradients(calls)
            if values.shape[:1] == own.shape[:1] and head_nodes & upstream([values.grad_fn])
        ]

    others = [call for call in trace.calls if call.module is not head]
    logits = derived(trace.losses) or derived(others)[-1:]
    if not logits:
        return False
    width = own.shape[-1]
    if not any(width in (values.shape[1:] or (1,)) for values in logits):
        return True
    if own.ndim > 2 or width == 1 or any(same_classes(own, values) for values in logits):
        return False
    # A margin, a prior or a norm layer may change the head's predictions. A weight matrix may not.
    following = _after(head_nodes, trace.calls)
    return any(weight.ndim > 1 for call in following for weight in _own_weights(call))


def _own_weights(call: Seen) -> list[nn.Parameter]:
    assert call.module is not None
    return list(call.module.parameters(recurse=False))


def _after(nodes: set[object], calls: Iterable[Seen]) -> list[Seen]:
    """Return the calls whose output is computed from one of ``nodes``."""
    return [call for call in calls if call.node not in nodes and nodes & upstream([call.node])]


def _with_gradients(calls: Iterable[Seen]) -> list[Tensor]:
    return [call.values for call in calls if call.values is not None and call.values.requires_grad]
