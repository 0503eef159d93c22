"""Deciding, from a trace of its first batch, where a user's step has its classifier's logits.

The classifier is the head, or else the layer behind the loss against our labels, or else the one behind an argmax. Its
logits are the first of these that exists: what the step returns, what it takes an argmax of, and the output of the
outermost module around it. A loss's own input counts only where it joins several outputs or no module gives the
logits, since a step may add a margin or a prior for the loss alone.
"""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._data.outputs import Outputs, by_class, logits_field
from lightning_fax._data.task import Tags
from lightning_fax._model.agreement import close, same_classes
from lightning_fax._model.head_layer import HeadLayer, is_linear
from lightning_fax._model.trace import Origin, OriginTrace, Seen
from lightning_fax._util.checks import UsageError

RETURN_LOGITS = (
    'Return the final logits from `validation_step`, as {"logits": logits}, and those are scored.'
)


class NoLogits(UsageError):
    """The step shows no logits at all."""


@dataclass
class LogitSource:
    """Where a step has its logits, and what its loss does with the labels.

    Attributes:
        layers: The classifier's last layers, as a mask of a trace's bits.
        width: The classifier's number of outputs.
        module: The module whose first output is scored where the step shows nothing better.
        returned: Whether the step returns the logits as a bare tensor.
        traced: Whether each batch needs a trace, to find what the step decides by.
        squashed: Whether what is scored has been through a sigmoid or a softmax, or None if the trace cannot tell.
        converts: Whether the step returns the module's output in another form, such as its softmax. The output itself
            is then scored, since that is what a rule will be called on.
        changes: Whether the step decides by other values than the module gives.
        ignored: The labels that the step's loss leaves out.
    """

    layers: int
    width: int
    module: nn.Module | None = None
    returned: bool = False
    traced: bool = False
    squashed: bool | None = None
    converts: bool = False
    changes: bool = False
    ignored: set[int] = field(default_factory=set)

    def fits(self, values: Tensor, origin: Origin, rows: int) -> bool:
        """Return whether a tensor may be the classifier's logits."""
        from_classifier = not self.layers or origin.upstream & self.layers > 0
        return from_classifier and not origin.from_labels and values.numel() == self.width * rows

    def uses(self, trace: OriginTrace) -> list[Seen]:
        """Return the classifier's tensors that the step decides by, or else those that it gives to its loss."""

        def fitting(tensors: list[Seen]) -> list[Seen]:
            return [seen for seen in tensors if self.fits(seen.values, seen.origin, trace.rows)]

        return fitting(trace.decisions) or fitting(trace.losses_on_labels())

    def returned_logits(self, returned: Any) -> Any:
        """Return the logits in what the step returned, or None if it does not return them."""
        if self.converts:
            return None
        if self.returned:
            return returned
        named = logits_field(returned)
        return None if named is returned else named


def find_source(
    trace: OriginTrace, head: HeadLayer | None, returned: Any, check: bool
) -> LogitSource:
    """Return where the traced step has its logits. With ``check``, refuse a head that does not give them."""
    classifier = trace.calls_of(head.layer)[0] if head else _classifier(trace)
    source = LogitSource(classifier.origin.last, classifier.values.numel() // trace.rows)
    source.module = _outermost_module(trace, source, default=head.layer if head else None)
    uses = source.uses(trace)
    if source.module is None and not uses:
        raise NoLogits(
            f"`validation_step` shows no logits that do not depend on the labels. {RETURN_LOGITS}"
        )
    if head and check:
        _check_head(trace, head)

    # The module's output stands, unless the step decides by other values or joins it with other
    # outputs.
    first, *later = trace.calls_of(source.module) or uses[-1:]
    # A second call that gives the same, as for a metric and then for the loss, is no other view.
    repeats = [seen for seen in later if not close(seen.values, first.values)]
    used = uses[-1] if uses else first
    forms = [first.values, *_other_forms(first.values)]
    is_changed = bool(uses) and not any(_is_among(use.values, forms) for use in uses)
    is_joined = bool(repeats) or used.origin.upstream != first.origin.upstream
    source.traced = source.module is None or (is_changed and (used.targets is None or is_joined))

    if trace.is_like_logits(returned):
        source.returned = source.fits(returned, trace.origin(returned), trace.rows)
    final = source.returned_logits(returned)
    is_same = _is_among(final, forms[:1])
    if source.module is not None and not is_same and _is_among(final, forms[1:]):
        source.converts = True
        source.traced = False
        origin = first.origin
    elif final is not None:
        origin = trace.origin(final)
        source.changes = isinstance(final, Tensor) and not is_same
    elif source.traced:
        origin = used.origin
        source.changes = is_changed
    else:
        origin = first.origin
        if repeats and not uses:
            _refuse_repeats(head, 1 + len(repeats))
        if is_changed:
            _warn_of_other_logits(first.values, used.values, trace.rows)
    source.squashed = trace.is_squashed(origin)
    source.ignored = {seen.ignore_index for seen in trace.losses_on_labels()}
    _check_labels(trace, source)
    if head and check and origin.upstream and not origin.upstream & trace.bits[head.layer]:
        raise head.problem("has no part in the logits that the model gives")
    return source


def find_cut(trace: OriginTrace, outputs: Outputs) -> list[float] | None:
    """Return each class's logit at the step's own threshold, as in ``probabilities > 0.3``.

    It is None if the step has no threshold, has the usual one, or scores at several.
    """
    logits = outputs.logits
    assert logits is not None
    has_two_classes = outputs.task.choose(one_class=logits.shape[1] == 2, tags=False)
    if not outputs.task.choose(one_class=has_two_classes, tags=True):
        return None
    scores = (logits.diff(dim=1) if has_two_classes else logits).float()
    cuts = set()
    for seen in trace.thresholded():
        threshold = torch.as_tensor(seen.targets).detach().cpu().double().flatten()
        if _is_among(seen.values, [scores.sigmoid()], size=2**-7):
            threshold = threshold.logit()
        elif not _is_among(seen.values, [scores], size=2**-7):
            continue
        elif Tags().are_probabilities(scores):
            continue  # torchmetrics takes such a batch of logits for probabilities
        if threshold.isfinite().all():
            cuts.add(tuple(threshold.expand(scores.shape[1]).tolist()))
    if len(cuts) != 1 or not any(cut := list(cuts.pop())):
        return None
    return [0.0, *cut] if has_two_classes else cut


def _classifier(trace: OriginTrace) -> Seen:
    """Return a tensor from the classifier. Of several, the one that the model's own ``forward`` gives goes first."""
    own = trace.calls_of(trace.model)
    decisions = [
        seen for seen in trace.decisions if seen.origin.upstream and not seen.origin.from_labels
    ]
    found = trace.losses_on_labels() or decisions or own or trace.calls[-1:] or trace.decisions
    if not found:
        raise NoLogits(
            "`validation_step` calls no module that gives one row of logits a sample. "
            f"{RETURN_LOGITS}"
        )
    for seen in found:
        if own and seen.origin.last == own[0].origin.last:
            return seen
    first, *others = found
    if any(not seen.origin.upstream & first.origin.last for seen in others):
        warnings.warn(
            "`validation_step` scores several classifiers; the first of them is used. "
            f"{RETURN_LOGITS}",
            stacklevel=3,
        )
    return first


def _outermost_module(
    trace: OriginTrace, source: LogitSource, default: nn.Module | None
) -> nn.Module | None:
    """Return the outermost module that holds the classifier and gives its logits."""
    layers = {layer for layer, bit in trace.bits.items() if bit & source.layers}
    for seen in reversed(trace.calls):
        assert seen.module is not None
        holds_classifier = not layers or not layers.isdisjoint(seen.module.modules())
        if holds_classifier and source.fits(seen.values, seen.origin, trace.rows):
            return seen.module
    return default


def _other_forms(outputs: Tensor) -> list[Tensor]:
    """Return what says the same as these outputs: the probabilities of logits, and the logits of probabilities."""
    outputs = outputs.float()
    forms = [outputs.sigmoid()]
    if outputs.shape[1:] > (1,):
        forms += [outputs.softmax(-1), outputs.log_softmax(-1)]
    if outputs.min() >= 0:
        forms += [outputs.log(), outputs.logit()]
    return forms


def _is_among(values: Any, forms: list[Tensor], size: float = 1e-4) -> bool:
    if not isinstance(values, Tensor) or values.numel() != forms[0].numel():
        return False
    return any(close(form, values.reshape(form.shape), size=size) for form in forms)


def _check_head(trace: OriginTrace, head: HeadLayer) -> None:
    bit = trace.bits[head.layer]
    losses = trace.losses_on_labels()
    last = [seen for seen in trace.calls if is_linear(seen.module)][-1]
    is_confirmed = any(seen.origin.last & bit for seen in losses)
    if head.guessed and last.module is not head.layer and not is_confirmed:
        raise head.problem(f"is the last nn.Linear defined, but {last.name!r} runs after it")
    scored = losses if losses and head.guessed else losses + trace.decisions
    if scored and not any(seen.origin.upstream & bit for seen in scored):
        raise head.problem(
            "has no part in the logits that `validation_step` scores against these labels"
        )


def _refuse_repeats(head: HeadLayer | None, calls: int) -> None:
    cause = f"is called {calls} times a batch, as by test-time augmentation"
    if head:
        raise head.problem(cause, RETURN_LOGITS)
    raise UsageError(
        f"The model {cause}, and the step does not show what it decides by. {RETURN_LOGITS}"
    )


def _warn_of_other_logits(own: Tensor, for_loss: Tensor, rows: int) -> None:
    if not same_classes(by_class(own, rows), by_class(for_loss, rows), ranked=True):
        warnings.warn(
            "The loss in `validation_step` gets other logits than the model gives, and the "
            f"model's are scored. If you predict by the others: {RETURN_LOGITS}",
            stacklevel=3,
        )


def _check_labels(trace: OriginTrace, source: LogitSource) -> None:
    """Refuse a step whose classifier is held to other class indices than those that we would count against."""
    if trace.losses_on_labels():
        return
    labels = trace.targets.labels
    for seen in trace.losses:
        targets = seen.targets
        # A loss on pseudo-labels or on soft targets says nothing about the labels.
        are_classes = not targets.is_floating_point() and not trace.origin(targets).upstream
        if (
            not are_classes
            or targets.shape != labels.shape
            or not seen.origin.last & source.layers
        ):
            continue
        targets = targets.cpu()
        if (targets != labels)[targets != seen.ignore_index].any():
            raise UsageError(
                "The loss in `validation_step` gets other labels than the batch's field "
                "`target_key` holds, so scores against that field would be wrong. Set "
                "`target_key`, or renumber the labels in the data and not in the step."
            )
