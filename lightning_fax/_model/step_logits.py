"""The logits and features of a user's own step, whether Lightning's loop runs it or ours."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._data.output_kind import OutputKind
from lightning_fax._data.outputs import Outputs, by_class, logits_field
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass, Tags, Task
from lightning_fax._model.changes import Changes, StepHook
from lightning_fax._model.head_layer import HeadLayer
from lightning_fax._model.logit_source import (
    RETURN_LOGITS,
    LogitSource,
    NoLogits,
    find_cut,
    find_source,
)
from lightning_fax._model.trace import OriginTrace
from lightning_fax._util.checks import UsageError


def traced_kind(outputs: Outputs, squashed: bool) -> OutputKind:
    """Return the kind of outputs that were seen to come from a sigmoid or a softmax, or seen not to."""
    values = outputs.logits
    assert values is not None
    # The model may have scaled its probabilities.
    return OutputKind.of(outputs.task, values, squashed and Tags().are_probabilities(values))


class StepLogits:
    """Reads the outputs of each step between ``start`` and ``finish``. At other times, the model has no hook.

    The first batch is traced, to find the source of the logits. Later ones mostly need two hooks.

    Args:
        model: The model that the step runs.
        head: The layer whose features are wanted, if any.
        changes: Removes the hooks of an unfinished step when it closes.
        check: Whether to refuse a head that does not give the step's logits.

    Attributes:
        source: Where the step has its logits, once the first batch has shown that.
        kind: How its outputs become logits, if the first batch's trace could tell. If not, they are left as they are.
    """

    def __init__(
        self, model: nn.Module, head: HeadLayer | None, changes: Changes, check: bool = True
    ) -> None:
        self.source: LogitSource | None = None
        self.kind: OutputKind | None = None
        self._model = model
        self._head = head
        self._num_classes = head.num_classes if head else 0
        self._check = check
        self._during_step = changes.enter_context(Changes())
        self._hooks: list[StepHook] = []
        if head:
            self._add_hook(head.layer, self._keep_head_call)

    def start(self, given: Any, labels: Tensor, task: Task | None = None) -> None:
        """Start to watch a step.

        Args:
            given: The batch's field of targets.
            labels: The labels that it holds, on the host.
            task: How they are read. By default, each is one of the head's classes.
        """
        self._targets = Targets(task or OneClass(self._num_classes), labels)
        self._head_calls: list[tuple[Tensor, Tensor]] = []  # what went in, and what came out
        self._outputs: list[Tensor] = []  # of the source's module
        self._trace: OriginTrace | None = None
        for hook in self._hooks:
            hook.turn_on(self._during_step)
        if self.source is None or self.source.traced:
            self._trace = OriginTrace(self._model, self._during_step, given, self._targets)

    def stop(self) -> None:
        self._during_step.close()

    def finish(self, returned: Any) -> Outputs:
        """Return the step's outputs for every row. Where it averages several views, so are their features."""
        self.stop()
        head = self._head
        if head:
            self._check_head_calls(head)
        source = self.source or self._find_source(returned)

        logits = source.returned_logits(returned)
        if logits is None and source.traced and self._trace:
            uses = source.uses(self._trace)
            logits = uses[-1].values if uses else None
        if logits is None:
            if not self._outputs:
                raise UsageError(
                    "`validation_step` does not call the same modules on every batch. "
                    f"{RETURN_LOGITS}"
                )
            logits = self._outputs[0]
            del self._head_calls[1:]
        logits = by_class(logits, len(self._targets), self._num_classes)
        outputs = Outputs.of(self._targets, logits)
        if self.kind is None and source.squashed is not None:
            self.kind = self._find_kind(source, outputs, returned)
        if self.kind is not None:
            outputs = outputs.read_as(self.kind)
        if head:
            assert outputs.logits is not None and outputs.given is not None
            uncut = outputs.logits if outputs.kind.probabilities else outputs.given
            outputs.features = self._features(head, uncut)
        return outputs

    def _find_kind(self, source: LogitSource, outputs: Outputs, returned: Any) -> OutputKind:
        assert self._trace is not None
        kind = traced_kind(outputs, bool(source.squashed))
        # Logits that the step returns by name, or takes an argmax of, are what it decides by.
        is_named = logits_field(returned) is not returned and logits_field(returned) is not None
        if is_named or self._trace.decisions:
            return kind
        return replace(kind, cut=find_cut(self._trace, outputs.read_as(kind)))

    def _check_head_calls(self, head: HeadLayer) -> None:
        if not self._head_calls:
            if self._trace and not self._trace.calls:
                raise NoLogits("The step calls no layer.")
            raise head.not_called()
        if not head.pooled:
            for features, _ in self._head_calls:
                head.check_features(features, len(self._targets))

    def _features(self, head: HeadLayer, logits: Tensor) -> Tensor:
        views = [head.pool(*call, logits) if head.pooled else call[0] for call in self._head_calls]
        features = views[0] if len(views) == 1 else torch.stack(views).mean(0)
        if not features.isfinite().all():
            raise UsageError(
                "The features that enter the head hold NaN or infinite values. Look for NaN in "
                "the inputs; if the backbone trains, lower its learning rate."
            )
        return features

    def _find_source(self, returned: Any) -> LogitSource:
        assert self._trace is not None
        # A head that runs on every token gives no logits that a trace would keep.
        head = None if self._head and self._head.pooled else self._head
        self.source = find_source(self._trace, head, returned, self._check)
        self._outputs = [seen.values for seen in self._trace.calls_of(self.source.module)]
        if self.source.module is not None:
            self._add_hook(self.source.module, self._keep_output)
        return self.source

    def _add_hook(self, module: nn.Module, hook: Callable[..., None]) -> None:
        self._hooks.append(StepHook(module.register_forward_hook(torch.compiler.disable(hook))))

    def _keep_head_call(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if args:
            self._head_calls.append((args[0].detach(), output.detach()))

    def _keep_output(self, module: nn.Module, args: Any, output: Any) -> None:
        logits = logits_field(output)
        if isinstance(logits, Tensor):
            self._outputs.append(logits.detach().clone())  # the step may go on in place
