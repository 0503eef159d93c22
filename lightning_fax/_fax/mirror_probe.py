"""What a user's training step does with one batch, as far as mirroring depends on it."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._core.graph import upstream

_VALUES = 4096  # of each row; they are enough to know it by
_FEWEST = 6  # with fewer values a row, two rows explain a third by chance


class MirrorStepProbe:
    """Sees what the first layer gets, and where in the graph each layer's output lies."""

    def __init__(self, model: nn.Module, head: str, inputs: Tensor, undo: ExitStack) -> None:
        self._head, self._size, self._given = head, (len(inputs), inputs.numel()), _sample(inputs)
        self._got: Tensor | None = None
        self._outputs: list[tuple[str, Any]] = []
        self._linear = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in model.named_modules():
            if name == head or next(module.parameters(recurse=False), None) is not None:
                undo.enter_context(module.register_forward_hook(_Probe(partial(self._after, name))))
            if next(module.children(), None) is None and not isinstance(module, torch.jit.ScriptModule):
                # It goes first, since PairedDropout's hook puts ones in the place of the layer's input.
                undo.enter_context(module.register_forward_pre_hook(_Probe(self._before), prepend=True))

    @property
    def saw_gradients(self) -> bool:
        return any(node is not None for _, node in self._outputs)

    def bypassing(self, loss: Tensor) -> list[str]:
        """Return the layers that reach ``loss`` around the head, and the linear ones that follow it.

        One that feeds the head may, as under a penalty on the features, unless more layers follow the head.
        """
        heads = {node for name, node in self._outputs if name == self._head}
        before, reached = upstream(heads), upstream([loss.grad_fn], heads)
        layers = [(name, node) for name, node in self._outputs if node in reached]
        after = {node for _, node in layers if node not in before and heads & upstream([node])}
        around = [name for name, node in layers if node not in after and (after or node not in before)]
        return around + [name for name, node in layers if node in after and name in self._linear]

    def rows_were_mixed(self) -> bool:
        """Whether most rows that the first layer got are another row of the batch, or a blend with one."""
        given, got = self._given, self._got
        if got is None or given.shape[1] < _FEWEST:
            return False
        lengths, overlaps = given.square().sum(1).clamp_min(1e-30), given @ given.T
        remains = got - ((got * given).sum(1) / lengths)[:, None] * given
        unexplained = remains.square().sum(1)
        # Take each row's own direction out of every possible partner, and see whether one explains what remains.
        apart = (lengths - overlaps.square() / lengths[:, None]).clamp_min(1e-9 * lengths)
        twins = torch.eye(len(given), dtype=torch.bool).roll(len(given) // 2, 1)  # they explain a changed hidden part
        explained = ((remains @ given.T).square() / apart).masked_fill(twins, 0).amax(1)
        mixed = (unexplained > 1e-3 * got.square().sum(1)) & (explained > 0.9999 * unexplained)
        return bool(mixed.double().mean() > 0.5)

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if (
            self._got is None
            and args
            and isinstance(args[0], Tensor)
            and (*args[0].shape[:1], args[0].numel()) == self._size
        ):
            self._got = _sample(args[0])

    def _after(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._outputs.append((name, getattr(output, "grad_fn", None)))


class _Probe:
    """A hook whose copies do nothing, since the step may copy a layer."""

    def __init__(self, see: Any = None) -> None:
        self._see = see

    def __call__(self, *arguments: Any) -> None:
        if self._see:
            self._see(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Probe, ()


def _sample(inputs: Tensor) -> Tensor:
    flat = inputs.detach().reshape(len(inputs), -1)
    return flat[:, :: -(-flat.shape[1] // _VALUES)].cpu().double().nan_to_num(0, 0, 0)
