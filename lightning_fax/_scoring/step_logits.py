"""The logits and features of a user's own step, whether Lightning's loop runs it or ours.

The logits are the first of these that exists: what the step returns, what it takes an argmax of, what it gives to a
classification loss, and the output of the outermost module. The first batch shows which. It runs uncompiled.
"""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_fax._core.checks import UsageError
from lightning_fax._lightning.changes import Changes
from lightning_fax._scoring.counts import finite
from lightning_fax._scoring.head import Head
from lightning_fax._scoring.logits import by_class, labels_of, logits_field
from lightning_fax._scoring.step_uses import StepUses, Use, like_logits

_RETURN_LOGITS = 'Return the final logits from `validation_step`, as {"logits": logits}, and those are scored.'


class NoLogits(UsageError):
    """The step shows no logits at all."""


class _Call(NamedTuple):
    module: nn.Module
    features: Any
    output: Tensor
    from_head: bool
    uses_before: int


class StepLogits:
    """Call ``start`` before a step, and ``finish`` after it. Its hooks do nothing in between."""

    def __init__(self, model: nn.Module, head: Head | None, changes: Changes, check: bool = True) -> None:
        self._model, self._head, self._changes, self._check = model, head, changes, check
        self._source: nn.Module | None = None
        self._follows_uses = self._takes_returned = self._squashed = False
        self._batch = changes.enter_context(Changes())
        self._calls: list[_Call] | None = None
        self._uses: StepUses | None = None
        self._labels = torch.zeros(0)

    def start(self, targets: Any, labels: Tensor) -> None:
        self._calls, self._labels, self._uses = [], labels, None
        self._batch.callback(setattr, self, "_calls", None)
        if self._source is None:
            for module in self._model.modules():
                if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                    self._batch.enter_context(module.register_forward_hook(self._record))
        if self._source is None or self._follows_uses:
            self._batch.enter_context(torch.compiler.set_stance("force_eager"))
            self._uses = self._batch.enter_context(StepUses(targets, len(labels)))

    def stop(self) -> None:
        self._batch.close()

    def finish(self, returned: Any) -> tuple[Tensor, Tensor | None]:
        """Return (N, K) logits, and the features that entered the head: their mean, where views are averaged."""
        calls, rows, head = self._calls or [], len(self._labels), self._head
        self.stop()
        named = returned.get("logits") if isinstance(returned, Mapping) else getattr(returned, "logits", None)
        own = [call for call in calls if head and call.module is head.layer]
        if head and (calls or self._source):
            if not own:
                raise head.not_called()
            for call in own:
                head.check_features(call.features, rows)
        if self._source is None:
            self._identify(calls, own, returned, named)
        logits = named if named is not None else returned if self._takes_returned else None
        if logits is None and self._follows_uses and (uses := self._relevant_uses(self._first(calls))):
            logits = uses[-1].logits
        if logits is None:
            logits, own = self._first(calls).output, own[:1]
        logits = by_class(logits.logit(1e-7) if self._squashed else logits, rows, head.num_classes if head else None)
        if not own:
            return logits, None
        return logits, finite(own[0].features if len(own) == 1 else torch.stack([c.features for c in own]).mean(0))

    def _record(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        logits, uses = logits_field(output), self._uses
        is_head = self._head is not None and module is self._head.layer and len(args) > 0
        if self._calls is None or not (is_head or like_logits(logits, len(self._labels))):
            return
        if uses and is_head:
            uses.mark_head(logits)
        features, seen = (
            args[0].detach() if is_head else None,
            (uses.from_head(logits), len(uses.found)) if uses else (),
        )
        self._calls.append(_Call(module, features, logits.detach().clone(), *seen or (True, 0)))

    def _first(self, calls: list[_Call]) -> _Call:
        if (call := next((call for call in calls if call.module is self._source), None)) is None:
            raise UsageError(f"`validation_step` does not call the same modules on every batch. {_RETURN_LOGITS}")
        return call

    def _identify(self, calls: list[_Call], own: list[_Call], returned: Any, named: Any) -> None:
        head, rows = self._head, len(self._labels)
        if head:
            around = [c for c in calls if own and c.from_head and c.output.numel() == own[0].output.numel()]
            candidates = [c for c in around if head.layer in c.module.modules()] or own
        else:
            weighted = [c for c in calls if next(c.module.parameters(), None) is not None]
            candidates = [c for c in calls if c.module is self._model] or weighted
        if not candidates:
            raise NoLogits(f"`validation_step` calls no module that gives one row of logits a sample. {_RETURN_LOGITS}")
        self._source = candidates[-1].module
        first = self._first(calls)
        raw, uses = (own[0] if own else first).output, self._relevant_uses(own[0] if own else first)
        self._follows_uses = bool(uses) and not any(_same_classifier(first.output, use.logits) for use in uses)
        final = uses[-1].logits if self._follows_uses else first.output
        if like_logits(returned, rows) and returned.numel() == final.numel():  # a column could also be the losses
            self._takes_returned = final.numel() > rows or _affine(raw, returned) or _affine(raw, returned.logit(1e-7))
        final = named if named is not None else returned if self._takes_returned else final
        if isinstance(final, Tensor) and final.numel() == rows == raw.numel() and 0 <= final.min() <= final.max() <= 1:
            self._squashed = not _affine(raw, final)
        repeated = sum(call.module is self._source for call in calls)
        self._warn_of_other_targets()
        if self._check and head:
            self._check_head(head, calls, uses)
        if repeated > 1 and not (uses or self._takes_returned or named is not None):
            cause = f"is called {repeated} times a batch, as by test-time augmentation"
            if head:
                raise head.problem(cause, _RETURN_LOGITS)
            warnings.warn(f"The model {cause}, and its first output is scored. {_RETURN_LOGITS}", stacklevel=2)
        eager: Callable[..., Any] = torch.compiler.disable
        for module in {self._source, head.layer if head else self._source}:
            self._changes.enter_context(module.register_forward_hook(eager(self._record)))

    def _relevant_uses(self, after: _Call) -> list[Use]:
        """Return the decisions among the classes that follow a call, or else the losses against our labels."""
        found = self._uses.found if self._uses else []
        losses = [use for use in found if self._has_our_labels(use.targets)]
        decisions = [use for use in found[after.uses_before :] if use.targets is None]
        like = after.output if self._head or not losses else losses[-1].logits
        sized = [[use for use in uses if use.logits.numel() == like.numel()] for uses in (decisions, losses)]
        return sized[0] or sized[1]

    def _has_our_labels(self, targets: Tensor | None) -> bool:
        with suppress(UsageError):
            return targets is not None and torch.equal(labels_of(targets).cpu(), self._labels.cpu())
        return False

    def _warn_of_other_targets(self) -> None:
        given = [use.targets for use in (self._uses.found if self._uses else ()) if use.targets is not None]
        if given and not any(t.is_floating_point() or self._has_our_labels(t) for t in given):
            warnings.warn(
                "The loss in `validation_step` gets other labels than the batch's field `target_key` holds, and the "
                "scores count against that field. Set `target_key`, or renumber the labels in the data.",
                stacklevel=3,
            )

    def _check_head(self, head: Head, calls: list[_Call], uses: list[Use]) -> None:
        names = {module: name for name, module in head.model.named_modules()}
        last = [call.module for call in calls if isinstance(call.module, nn.Linear)][-1]
        if head.guessed and last is not head.layer:
            raise head.problem(f"is the last nn.Linear defined, but {names[last]!r} runs after it")
        if uses and not any(use.from_head for use in uses):
            raise head.problem("has no part in the logits that `validation_step` scores")


def _same_classifier(logits: Tensor, other: Tensor) -> bool:
    if logits.numel() != other.numel():
        return False
    logits, other = logits.float(), other.float().reshape(logits.shape).to(logits.device)
    forms = (logits, logits.softmax(-1), logits.log_softmax(-1))
    return any(torch.allclose(form, other, rtol=1e-4, atol=1e-6) for form in forms)


def _affine(logit: Tensor, other: Tensor) -> bool:
    """Whether ``other`` is a single ``logit`` times a positive number, plus another."""
    x, y = (values.detach().cpu().double().flatten() for values in (logit, other))
    usable = y.abs() < 12  # further out, a sigmoid has lost its digits
    x, y = x[usable] - x[usable].mean(), y[usable] - y[usable].mean()
    return bool(x @ y >= (1 - (1e-3 if other.element_size() < 4 else 1e-7)) * x.norm() * y.norm())
