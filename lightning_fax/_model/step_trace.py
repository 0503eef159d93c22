"""Following one run of a user's step: which layers each tensor comes from, and which ones it takes for logits."""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fax._data.logits import logits_field
from lightning_fax._model.changes import Changes

_DECISIONS = {torch.argmax, Tensor.argmax, torch.max, Tensor.max, torch.topk, Tensor.topk}
_LOSSES = {F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits, F.binary_cross_entropy}
_SIGMOIDS = {torch.sigmoid, Tensor.sigmoid, Tensor.sigmoid_, torch.special.expit}
_LOGARITHMS = {torch.log, Tensor.log, torch.logit, Tensor.logit, torch.special.logit}


class Origin(NamedTuple):
    """Sets of layers are bit masks."""

    last: int = 0  # the layers that a tensor has come through last
    upstream: int = 0  # and all that it has come through
    from_labels: bool = False
    probability: bool = False  # whether a sigmoid came after those layers


class Seen(NamedTuple):
    """A module's output, or a tensor that the step decides by, or one that it gives to a loss with ``targets``."""

    values: Tensor
    origin: Origin
    module: nn.Module | None = None
    targets: Tensor | None = None
    ignore_index: int = -100


class StepTrace(TorchFunctionMode):
    """It follows until ``changes`` closes, with compilation off. A decision inside a network is none of the step's."""

    def __init__(self, model: nn.Module, targets: Any, rows: int, changes: Changes) -> None:
        super().__init__()
        self.outputs: list[Seen] = []
        self.decisions: list[Seen] = []
        self.losses: list[Seen] = []
        self._rows, self._origins, self._depth = rows, WeakIdKeyDictionary(), 0
        if isinstance(targets, Tensor):
            self._origins[targets] = Origin(from_labels=True)
        modules = [
            m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)
        ]  # it takes no hooks
        weighted = [m for m in modules if m is model or next(m.parameters(), None) is not None]
        layers = [
            m for m in weighted if isinstance(m, nn.Linear) or next(m.children(), None) is None
        ]
        self.bits = {layer: 1 << index for index, layer in enumerate(layers)}
        for module in weighted:
            changes.enter_context(module.register_forward_pre_hook(self._before))
            changes.enter_context(module.register_forward_hook(self._after, always_call=True))
        changes.enter_context(torch.compiler.set_stance("force_eager"))
        changes.enter_context(self)

    def origin(self, tensor: Any) -> Origin:
        return self._origins.get(tensor, Origin()) if isinstance(tensor, Tensor) else Origin()

    def _before(self, module: nn.Module, args: Any) -> None:
        self._depth += 1

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        self._depth -= 1
        if isinstance(values := logits_field(output), Tensor):
            if bit := self.bits.get(module):
                before = self.origin(values)
                self._origins[values] = Origin(bit, before.upstream | bit, before.from_labels)
            self._keep(self.outputs, values, module=module)

    def _keep(self, kept: list[Seen], values: Tensor, **details: Any) -> None:
        if like_logits(values, self._rows):
            kept.append(Seen(values.detach().clone(), self.origin(values), **details))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        given = _tensors([*args, *(kwargs or {}).values()])
        if func in _LOSSES:
            self._keep(
                self.losses,
                given[0],
                targets=given[1],
                ignore_index=(kwargs or {}).get("ignore_index", -100),
            )
        elif (
            func in _DECISIONS
            and not self._depth
            and given[0].shape[1:] > (1,)
            and _by_row(func, args, kwargs or {})
        ):
            self._keep(self.decisions, given[0])
        origins = [self.origin(tensor) for tensor in given]
        last, upstream, from_labels, _ = (
            functools.reduce(operator.or_, part) for part in zip(Origin(), *origins, strict=True)
        )
        squashed = func in _SIGMOIDS or (
            func not in _LOGARITHMS and all(o.probability for o in origins if o.upstream)
        )
        result = func(*args, **(kwargs or {}))
        for tensor in _tensors([args[0] if func is Tensor.__setitem__ else result]):
            self._origins[tensor] = Origin(
                last, upstream, from_labels or func in _LOSSES, squashed and upstream > 0
            )
        return result


def like_logits(value: Any, rows: int) -> bool:
    """``squeeze()`` takes the row's dimension from a batch of one."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.ndim > 2:
        return False
    return value.shape[:1] == (rows,) or (rows == 1 and value.ndim < 2)


def _by_row(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    rest = (*args[2:], -1) if func in (torch.topk, Tensor.topk) else (*args[1:], None)
    dim = kwargs.get("dim", kwargs.get("axis", rest[0]))
    return isinstance(dim, int) and dim in (1, -1)


def _tensors(values: list[Any]) -> list[Tensor]:
    flat = (
        part
        for value in values
        for part in (value if isinstance(value, list | tuple) else [value])
    )
    return [value for value in flat if isinstance(value, Tensor)]
