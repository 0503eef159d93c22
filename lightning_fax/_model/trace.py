"""Watching one run of a user's step: which modules it calls, and what it gives to a loss or an argmax."""

from collections.abc import Callable, Container, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fax._data.flags import IGNORE_INDEX
from lightning_fax._data.outputs import logits_field
from lightning_fax._data.rows import map_tensors
from lightning_fax._data.targets import Targets
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import is_linear
from lightning_fax._util.checks import UsageError

_LOSSES = {F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits, F.binary_cross_entropy}
_DECISIONS = {torch.argmax, Tensor.argmax, torch.max, Tensor.max, torch.topk, Tensor.topk}
# What makes probabilities of logits. `exp` does so after a log-softmax, or in a sigmoid by hand.
_SQUASHING = {
    *(torch.sigmoid, Tensor.sigmoid, Tensor.sigmoid_, torch.special.expit, F.hardsigmoid),
    *(torch.softmax, Tensor.softmax, F.softmax, torch.special.softmax),
    *(torch.exp, Tensor.exp, Tensor.exp_, torch.erf, Tensor.erf, torch.special.ndtr),
}
_ABOVE = {torch.gt, Tensor.gt, Tensor.__gt__, torch.greater}
_AT_LEAST = {torch.ge, Tensor.ge, Tensor.__ge__, torch.greater_equal}
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_LOGARITHMS = {torch.log, Tensor.log, torch.logit, Tensor.logit, torch.special.logit}


class Origin(NamedTuple):
    """Where a tensor comes from. A set of layers is a bit mask, since every operation joins some."""

    last: int = 0  # the layers that it came through last
    upstream: int = 0  # all the layers that it came through
    from_labels: bool = False
    probability: bool = False  # whether a sigmoid or a softmax came after those layers
    comparisons: int = 0  # the comparisons with a threshold that it was made of, as a mask


_NOWHERE = Origin()


@dataclass(frozen=True)
class Seen:
    """A module's output, a loss's input, or a tensor that the step decides by.

    Attributes:
        values: The tensor, or None where it was not kept.
        module: The module that gave it.
        name: That module's name.
        node: The output's place in autograd's graph.
        input_node: The same for the module's first argument.
        origin: Where the tensor comes from. Only an ``OriginTrace`` knows.
        targets: What the loss compares it with.
        ignore_index: The label that the loss leaves out.
    """

    values: Any
    module: nn.Module | None = None
    name: str = ""
    node: Any = None
    input_node: Any = None
    origin: Origin = _NOWHERE
    targets: Any = None
    ignore_index: int = IGNORE_INDEX


class Trace(TorchFunctionMode):
    """Records a step, with its gradients and with compilation off, until ``changes`` closes.

    Args:
        model: The model that the step runs.
        changes: Ends the recording when it closes.
        head: The module from whose first call on the outputs are kept. Keeping earlier ones would cost memory.

    Attributes:
        calls: The calls of the model, the head and every module with weights, in the order in which they end.
        losses: The inputs of the classification losses.
    """

    def __init__(
        self, model: nn.Module, changes: ExitStack, *, head: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.calls: list[Seen] = []
        self.losses: list[Seen] = []
        self.model = model
        self._head = head
        self._past_head = False
        self._watched = []
        for name, module in model.named_modules():
            is_wanted = module in (model, head) or next(module.parameters(), None) is not None
            if is_wanted and not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                self._watched.append(module)
                hook = _UncopiedHook(partial(self._after_call, name))
                changes.enter_context(module.register_forward_hook(hook, always_call=True))
        changes.enter_context(torch.compiler.set_stance("force_eager"))
        changes.enter_context(self)

    def calls_of(self, module: nn.Module | None) -> list[Seen]:
        return [seen for seen in self.calls if seen.module is module]

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _LOSSES and args:
            self.losses.append(Seen(args[0]))
        return func(*args, **kwargs)

    def _after_call(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._past_head |= module is self._head
        values = logits_field(output)
        kept = values if self._past_head and isinstance(values, Tensor) else None
        # An operation in place would give the tensors other nodes later.
        input_node = getattr(args[0], "grad_fn", None) if args else None
        self.calls.append(Seen(kept, module, name, getattr(output, "grad_fn", None), input_node))


class OriginTrace(Trace):
    """A trace of a step without gradients, which follows every tensor back to the layers and labels that made it.

    It keeps copies of only those tensors that have the shape of logits.

    Args:
        model: The model that the step runs.
        changes: Ends the recording when it closes.
        given: The targets as the batch holds them.
        targets: Their task and labels.

    Attributes:
        decisions: The tensors of which the step takes an argmax. One inside a network is not the step's.
        bits: Each layer's bit in the masks of an ``Origin``.
    """

    def __init__(self, model: nn.Module, changes: ExitStack, given: Any, targets: Targets) -> None:
        self.decisions: list[Seen] = []
        self._comparisons: list[Seen] = []
        self._scored_comparisons = 0  # a mask of those whose result has met the labels
        self.targets = targets
        self.rows = len(targets)
        self._depth = 0  # how many modules are running
        self._origins = WeakIdKeyDictionary()
        if isinstance(given, Tensor):
            self._origins[given] = Origin(from_labels=True)
        super().__init__(model, changes)
        self.bits: dict[nn.Module, int] = {}
        for module in self._watched:
            changes.enter_context(module.register_forward_pre_hook(self._before_call))
            if is_linear(module) or next(module.children(), None) is None:
                self.bits[module] = 1 << len(self.bits)

    def origin(self, value: Any) -> Origin:
        return self._origins.get(value, _NOWHERE) if isinstance(value, Tensor) else _NOWHERE

    def is_squashed(self, origin: Origin) -> bool | None:
        """Return whether a sigmoid or a softmax came last, or None after a module whose work is not known."""
        if origin.probability:
            return True
        layers = [layer for layer, bit in self.bits.items() if bit & origin.last]
        are_known = all(is_linear(layer) or isinstance(layer, _CONVOLUTIONS) for layer in layers)
        return False if layers and are_known else None

    def is_like_logits(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.ndim > 2:
            return False
        # `squeeze()` takes the rows' dimension from a batch of one.
        return value.shape[:1] == (self.rows,) or (self.rows == 1 and value.ndim < 2)

    def losses_on_labels(self) -> list[Seen]:
        """Return the losses whose targets are the batch's labels."""
        labels = self.targets.labels
        found = []
        for seen in self.losses:
            with suppress(UsageError):
                given = self.targets.task.parse(torch.atleast_1d(seen.targets)).cpu()
                # A step may fill in the unknown labels before it masks their loss.
                if given.shape == labels.shape and (given == labels)[labels >= 0].all():
                    found.append(seen)
        return found

    def thresholded(self) -> list[Seen]:
        """Return what the step cuts at a threshold and then scores against the labels, with that as ``targets``."""
        mask = self._scored_comparisons
        return [seen for place, seen in enumerate(self._comparisons) if mask >> place & 1]

    def _is_threshold(self, func: Any, args: tuple[Any, ...]) -> bool:
        """Return whether a call compares a layer's outputs with a fixed number, or with one for each column."""
        if (func not in _ABOVE and func not in _AT_LEAST) or len(args) != 2 or self._depth:
            return False
        values, threshold = args
        if not self.is_like_logits(values) or not self.origin(values).upstream:
            return False
        if isinstance(threshold, Tensor):
            fits = threshold.numel() in (1, values.numel() // self.rows)
            return fits and self.origin(threshold) == _NOWHERE
        # With `>= 0`, torchmetrics asks whether it has been given probabilities.
        return func in _ABOVE or threshold != 0

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = _tensors([*args, *kwargs.values()])
        if func in _LOSSES:
            ignored = kwargs.get("ignore_index", IGNORE_INDEX)
            self._keep(self.losses, given[0], targets=given[1], ignore_index=ignored)
        elif (
            func in _DECISIONS and not self._depth and _picks_a_class(func, given[0], args, kwargs)
        ):
            self._keep(self.decisions, given[0])

        last = upstream = comparisons = 0
        from_labels = func in _LOSSES
        probability = func not in _LOGARITHMS
        for origin in map(self.origin, given):
            last |= origin.last
            upstream |= origin.upstream
            from_labels |= origin.from_labels
            comparisons |= origin.comparisons
            if origin.upstream:
                probability &= origin.probability
        probability = upstream > 0 and (probability or func in _SQUASHING)
        if self._is_threshold(func, args):
            comparisons = 1 << len(self._comparisons)
            self._keep(self._comparisons, args[0], targets=args[1])
        if from_labels:
            self._scored_comparisons |= comparisons

        result = func(*args, **kwargs)
        for tensor in _tensors([args[0] if func is Tensor.__setitem__ else result]):
            self._origins[tensor] = Origin(last, upstream, from_labels, probability, comparisons)
        return result

    def _before_call(self, module: nn.Module, args: Any) -> None:
        self._depth += 1

    def _after_call(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._depth -= 1
        values = logits_field(output)
        if isinstance(values, Tensor) and module in self.bits:
            bit = self.bits[module]
            before = self.origin(values)
            self._origins[values] = Origin(bit, before.upstream | bit, before.from_labels)
        self._keep(self.calls, values, module=module, name=name)

    def _keep(self, kept: list[Seen], values: Any, **details: Any) -> None:
        if self.is_like_logits(values):
            kept.append(Seen(values.detach().clone(), origin=self.origin(values), **details))


class Invocation(NamedTuple):
    """One call of a module, with copies of the tensors that went in and of the logits that came out."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    logits: Tensor | None


def record_arguments(modules: Iterable[nn.Module], changes: Changes) -> list[Invocation]:
    """Return a list that gets each call of these modules as it ends, until ``changes`` closes.

    It replaces ``forward``, since a hook would miss a step that calls ``self.forward(x)``.
    """
    invocations = []

    def record(
        module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        copied_args, copied_kwargs = map_tensors(torch.clone, (args, kwargs))
        output = forward(*args, **kwargs)
        logits = logits_field(output)
        logits = logits.clone() if isinstance(logits, Tensor) else None
        invocations.append(Invocation(module, copied_args, copied_kwargs, logits))
        return output

    for module in modules:
        recording = partial(record, module, module.forward)
        changes.set(module, "forward", wraps(module.forward)(recording))
    return invocations


def upstream(nodes: Iterable[Any], stops: Container[Any] = ()) -> set[Any]:
    """Return the nodes of autograd's graph that ``nodes`` depend on, without passing through ``stops``."""
    found = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node not in stops:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


class _UncopiedHook:
    """A hook whose copies do nothing, since the step may copy a layer."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        if self._function:
            self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _UncopiedHook, ()


def _picks_a_class(
    func: Any, values: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Return whether a call of ``max``, ``argmax`` or ``topk`` chooses among several columns in each row."""
    rest = (*args[2:], -1) if func in (torch.topk, Tensor.topk) else (*args[1:], None)
    dim = kwargs.get("dim", kwargs.get("axis", rest[0]))
    return values.shape[1:] > (1,) and isinstance(dim, int) and dim in (1, -1)


def _tensors(values: list[Any]) -> list[Tensor]:
    """Return the tensors among the values, and those one level down in a list or a tuple."""
    flat: list[Any] = []
    for value in values:
        flat += value if isinstance(value, list | tuple) else [value]
    return [value for value in flat if isinstance(value, Tensor)]
