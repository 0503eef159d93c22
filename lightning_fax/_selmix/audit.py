"""First-batch checks that the head is the classifier, and that a training step treats pair batches as SelMix needs.

Each audit watches one batch, with compilation off, until its ``ExitStack`` closes.
"""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_fax._core import draws
from lightning_fax._core.checks import UsageError
from lightning_fax._scoring.head import Head
from lightning_fax._scoring.logits import ranks_alike, unwrapped

_DECISIONS = {torch.argmax, Tensor.argmax, torch.max, Tensor.max, torch.topk, Tensor.topk}
_SKIP = "If you know that to be harmless, pass `check_model=False`."


class ClassifierAudit(TorchFunctionMode):
    """Watches an evaluation batch for signs that the user's classifier is not argmax(f W^T + b) of the head."""

    def __init__(self, head: Head, undo: ExitStack) -> None:
        super().__init__()
        self._head = head
        self._logits: Tensor | None = None
        self._linear = True
        self._later: list[str] = []
        self._outputs_alike: list[bool] = []
        self._decisions_alike: list[bool] = []
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in head.model.named_modules():
            if module is head.layer:
                undo.enter_context(module.register_forward_hook(self._after_head))
            elif not name or head.name.startswith(f"{name}."):
                undo.enter_context(module.register_forward_hook(self._after_parent))
            elif isinstance(module, nn.Linear):
                undo.enter_context(module.register_forward_hook(self._after_other(name)))
        undo.enter_context(self)

    def check_choice(self) -> None:
        if self._head.guessed and self._later:
            raise self._head.problem(f"is the last nn.Linear defined, but {self._later[-1]!r} runs after it")

    def check_logits(self, way_out: str) -> None:
        if not self._linear:
            raise self._head.problem("does not give f W^T + b, as a cosine head does not", way_out)
        if not all(self._outputs_alike) or (self._decisions_alike and not any(self._decisions_alike)):
            raise self._head.problem(
                "gives logits that are changed afterwards, which makes another classifier", way_out
            )

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in _DECISIONS and args and (len(args) > 1 or kwargs):
            self._compare(args[0], self._decisions_alike)
        return func(*args, **(kwargs or {}))

    def _after_head(self, layer: Any, args: tuple[Any, ...], output: Tensor) -> None:
        self._logits, self._later = output.detach().clone(), []
        if args:
            expected = torch.nn.functional.linear(args[0], layer.weight, layer.bias).float()
            self._linear &= torch.allclose(output.float(), expected, rtol=1e-2, atol=1e-4, equal_nan=True)

    def _after_parent(self, module: nn.Module, args: Any, output: Any) -> None:
        self._compare(unwrapped(output), self._outputs_alike)

    def _after_other(self, name: str) -> Callable[..., None]:
        return lambda *_: self._later.append(name) if self._logits is not None else None

    def _compare(self, other: Any, verdicts: list[bool]) -> None:
        logits = self._logits
        if logits is None or logits.ndim != 2 or not isinstance(other, Tensor) or not other.is_floating_point():
            return
        if logits.shape[1] == 1 and other.numel() == len(logits):  # one logit, or its sigmoid
            ours, theirs = logits.float().flatten(), other.float().flatten()
            near = torch.allclose(theirs, ours.sigmoid(), atol=1e-2)
            verdicts.append(near or torch.equal(ours > 0, theirs > 0))
        elif other.shape == logits.shape:
            verdicts.append(ranks_alike(logits, other))


class TrainingAudit:
    """Watches a training batch for rows that move or mingle before the head, and for a loss that goes round it."""

    def __init__(self, head: Head, inputs: Any, undo: ExitStack) -> None:
        self._head = head
        self._features: list[Tensor] = []
        self._outputs: set[Any] = set()
        self._probe: Tensor | None = None
        if isinstance(inputs, Tensor) and inputs.is_floating_point() and not inputs.requires_grad:
            # Adding zeros in place puts the inputs in the graph, and still lets the step work on them in place.
            self._probe = torch.zeros_like(inputs, requires_grad=True)
            inputs.data = inputs.clone(memory_format=torch.preserve_format)
            inputs.add_(self._probe)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(head.layer.register_forward_pre_hook(self._before_head, prepend=True))
        undo.enter_context(head.layer.register_forward_hook(lambda _, __, output: self._outputs.add(output.grad_fn)))

    def check_loss(self, loss: Tensor) -> None:
        around = _graph([loss.grad_fn], stop=self._outputs)
        before = _graph([features.grad_fn for features in self._features], stop=set())
        meets_data = any(not hasattr(node, "variable") for node in around & before)
        if meets_data and any(isinstance(getattr(node, "variable", None), nn.Parameter) for node in around):
            raise UsageError(
                f"Part of the loss goes round the head {self._head.name!r}, as with an auxiliary classifier, so "
                "unmixed features would meet the pairs' targets. Turn that part off while fine-tuning, freeze the "
                f"backbone, or use `fine_tune_head`. {_SKIP}"
            )

    def _before_head(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if args and args[0].requires_grad:
            self._features.append(args[0])
            if self._probe is not None and len(self._features) == 1 and args[0].shape[:-1] == self._probe.shape[:1]:
                self._check_rows(args[0], self._probe)

    def _check_rows(self, features: Tensor, probe: Tensor) -> None:
        """The features of some rows must have no gradient with respect to the other rows' inputs."""
        norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
        if any(isinstance(m, norms) and not m.track_running_stats for m in self._head.model.modules()):
            return  # batch statistics join all rows
        rng = draws.generator("audit")
        chosen = torch.rand(len(features), generator=rng) < 0.5
        chosen[0], chosen[1], chosen[-1] = True, False, False
        direction = (torch.randn(features.shape, generator=rng) * chosen[:, None]).to(features)
        try:
            (gradient,) = torch.autograd.grad(features, probe, direction, retain_graph=True, allow_unused=True)
        except RuntimeError as error:  # such as re-entrant activation checkpointing
            warnings.warn(f"SelMix could not check that `training_step` keeps the rows in order: {error}", stacklevel=1)
            return
        if gradient is not None and gradient[~chosen].nan_to_num(0).any():
            raise UsageError(
                "`training_step` shuffles or mixes the rows of a batch before the head, as its own mixup would, so "
                f"rows would get other rows' targets. Turn that off while fine-tuning, or use `fine_tune_head`. {_SKIP}"
            )


def _graph(roots: Iterable[Any], stop: set[Any]) -> set[Any]:
    """Return the autograd nodes that ``roots`` reach without passing through ``stop``."""
    seen, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node not in stop:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return seen
