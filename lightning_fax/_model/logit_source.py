"""Deciding, from a trace of its first batch, where a user's step has its classifier's logits.

The classifier is the head, or else the layer behind the loss against our labels, or else the one behind an argmax. Its
logits are the first of these that exists: what the step returns, what it takes an argmax of, and the output of the
outermost module around it. A loss's own input counts only where it joins several outputs or no module gives the
logits, since a step may add a margin or a prior for the loss alone.
"""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._data.logits import by_class, labels_of, logits_field, ranks_alike
from lightning_fax._model.head_layer import Head
from lightning_fax._model.step_trace import Seen, StepTrace, like_logits
from lightning_fax._util.checks import UsageError

RETURN_LOGITS = (
    'Return the final logits from `validation_step`, as {"logits": logits}, and those are scored.'
)


class NoLogits(UsageError):
    """The step shows no logits at all."""


@dataclass(frozen=True)
class LogitSource:
    module: nn.Module | None  # whose first output stands where nothing else does
    layers: int  # the classifier's last, as a trace's mask
    width: int
    returned: bool = False
    traced: bool = False  # whether each batch needs a trace, to find what the step decides by
    probability: bool = False
    ignored: frozenset[int] = frozenset()  # the labels that the step's loss leaves out
    renumbers: bool = False  # whether that loss gets other labels than the batch holds

    def decided(self, trace: StepTrace, labels: Tensor) -> list[Seen]:
        """Return the classifier's tensors that the step decides by, or else those that it gives to its loss."""
        decisions, losses = (
            [seen for seen in kind if _fits(seen, self.layers, self.width * len(labels))]
            for kind in (trace.decisions, _our_losses(trace, labels))
        )
        return decisions or losses


def named_logits(returned: Any) -> Any:
    return (
        None
        if isinstance(returned, Tensor) or (found := logits_field(returned)) is returned
        else found
    )


def find_source(
    trace: StepTrace,
    model: nn.Module,
    head: Head | None,
    labels: Tensor,
    returned: Any,
    check: bool,
) -> LogitSource:
    rows, named = len(labels), named_logits(returned)
    classifier = _classifier(trace, model, head, labels)
    layers, size = classifier.origin.last, classifier.values.numel()
    inside = {layer for layer, bit in trace.bits.items() if bit & layers}
    around = [
        s
        for s in trace.outputs
        if s.module and (not layers or not inside.isdisjoint(s.module.modules()))
    ]
    outermost = next(
        (s for s in reversed(around) if _fits(s, layers, size)), classifier if head else None
    )
    module = outermost.module if outermost else None
    source = LogitSource(module, layers, size // rows)
    uses = source.decided(trace, labels)
    if module is None and not uses:
        raise NoLogits(
            f"`validation_step` shows no logits that do not depend on the labels. {RETURN_LOGITS}"
        )
    first, *again = [seen for seen in trace.outputs if seen.module is module] or uses[-1:]
    differs = bool(uses) and not any(_same_classifier(first.values, use.values) for use in uses)
    joined = differs and (bool(again) or uses[-1].origin.upstream != first.origin.upstream)
    traced = module is None or (differs and (uses[-1].targets is None or joined))
    bare = like_logits(returned, rows) and _fits(
        Seen(returned, trace.origin(returned)), layers, size
    )
    final = returned if bare else named if named is not None else None
    if head and check:
        _check_head(trace, head, labels)
    if final is None and again and not uses:
        cause = f"is called {len(again) + 1} times a batch, as by test-time augmentation"
        if head:
            raise head.problem(cause, RETURN_LOGITS)
        warnings.warn(
            f"The model {cause}, and its first output is scored. {RETURN_LOGITS}", stacklevel=2
        )
    if (
        final is None
        and differs
        and not traced
        and not ranks_alike(*(by_class(s.values, rows) for s in (first, uses[-1])))
    ):
        warnings.warn(
            "The loss in `validation_step` gets other logits than the model gives, and the model's are scored. If you "
            f"predict by the others: {RETURN_LOGITS}",
            stacklevel=2,
        )
    given = [seen.targets for seen in trace.losses if seen.targets is not None]
    ours = _our_losses(trace, labels)
    if given and not ours and not any(targets.is_floating_point() for targets in given):
        source = replace(source, renumbers=True)
        warnings.warn(
            "The loss in `validation_step` gets other labels than the batch's field `target_key` holds, and the "
            "scores count against that field. Set `target_key`, or renumber the labels in the data.",
            stacklevel=2,
        )
    origin = trace.origin(final) if final is not None else (uses[-1] if traced else first).origin
    if head and check and origin.upstream and not origin.upstream & trace.bits[head.layer]:
        raise head.problem("has no part in the logits that the model gives")
    probability, ignored = (
        size == rows and origin.probability,
        {seen.ignore_index for seen in ours},
    )
    return replace(
        source, returned=bare, traced=traced, probability=probability, ignored=frozenset(ignored)
    )


def _classifier(trace: StepTrace, model: nn.Module, head: Head | None, labels: Tensor) -> Seen:
    """Of several, such as a student and a teacher, the one that the model's own ``forward`` gives goes first."""
    if head:
        return next(seen for seen in trace.outputs if seen.module is head.layer)
    own = [seen for seen in trace.outputs if seen.module is model]
    decisions = [
        seen for seen in trace.decisions if seen.origin.upstream and not seen.origin.from_labels
    ]
    found = _our_losses(trace, labels) or decisions or own or trace.outputs[-1:] or trace.decisions
    if not found:
        raise NoLogits(
            f"`validation_step` calls no module that gives one row of logits a sample. {RETURN_LOGITS}"
        )
    if own and (same := [seen for seen in found if seen.origin.last == own[0].origin.last]):
        return same[0]
    if any(not seen.origin.upstream & found[0].origin.last for seen in found[1:]):
        warnings.warn(
            f"`validation_step` scores several classifiers; the first of them is used. {RETURN_LOGITS}",
            stacklevel=3,
        )
    return found[0]


def _fits(seen: Seen, layers: int, size: int) -> bool:
    origin = seen.origin
    return (
        (not layers or origin.upstream & layers > 0)
        and seen.values.numel() == size
        and not origin.from_labels
    )


def _our_losses(trace: StepTrace, labels: Tensor) -> list[Seen]:
    found = []
    for seen in trace.losses:
        with suppress(UsageError):
            given = (
                None
                if seen.targets is None
                else labels_of(torch.atleast_1d(seen.targets), labels.ndim == 2).cpu()
            )
            if given is not None and given.shape == labels.shape and _agree(given, labels):
                found.append(seen)
    return found


def _agree(given: Tensor, labels: Tensor) -> bool:
    """A step may fill in the unknown ones among several labels a sample, before it masks their loss."""
    return bool(((given == labels) | ((labels < 0) & (labels.ndim == 2))).all())


def _check_head(trace: StepTrace, head: Head, labels: Tensor) -> None:
    names, bit = (
        {module: name for name, module in head.model.named_modules()},
        trace.bits[head.layer],
    )
    losses = _our_losses(trace, labels)
    scored = losses if losses and head.guessed else losses + trace.decisions
    last = [seen.module for seen in trace.outputs if isinstance(seen.module, nn.Linear)][-1]
    confirmed = any(seen.origin.last & bit for seen in losses)
    if head.guessed and last is not head.layer and not confirmed:
        raise head.problem(f"is the last nn.Linear defined, but {names[last]!r} runs after it")
    if scored and not any(seen.origin.upstream & bit for seen in scored):
        raise head.problem(
            "has no part in the logits that `validation_step` scores against these labels"
        )


def _same_classifier(logits: Tensor, other: Tensor) -> bool:
    logits, other = logits.float(), other.float().reshape(logits.shape).to(logits.device)
    forms = (logits, logits.softmax(-1), logits.log_softmax(-1))
    return any(torch.allclose(form, other, rtol=1e-4, atol=1e-6) for form in forms)
