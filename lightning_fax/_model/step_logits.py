"""The logits and features of a user's own step, whether Lightning's loop runs it or ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._data.counts import finite
from lightning_fax._data.logits import by_class, logits_field
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import Head
from lightning_fax._model.logit_source import (
    RETURN_LOGITS,
    LogitSource,
    NoLogits,
    find_source,
    named_logits,
)
from lightning_fax._model.step_trace import StepTrace
from lightning_fax._util.checks import UsageError

_UNCOMPILED: Callable[..., Any] = torch.compiler.disable


class StepLogits:
    """Call ``start`` before a step, and ``finish`` after it. Its hooks do nothing in between.

    The first batch is traced, to find the source of the logits. Later ones mostly need two hooks.
    """

    def __init__(
        self, model: nn.Module, head: Head | None, changes: Changes, check: bool = True
    ) -> None:
        self._model, self._head, self._changes, self._check = model, head, changes, check
        self.source: LogitSource | None = None
        self._batch = changes.enter_context(Changes())
        self._trace: StepTrace | None = None
        self._labels = torch.zeros(0)
        self._calls: list[tuple[Tensor, Tensor]] = []  # what entered the head, and what left it
        self._outputs: list[Any] = []
        self._running = False
        if head:
            changes.enter_context(
                head.layer.register_forward_hook(_UNCOMPILED(self._keep_features))
            )

    def start(self, targets: Any, labels: Tensor) -> None:
        self._labels, self._calls, self._outputs, self._trace = labels, [], [], None
        self._batch.set(self, "_running", True)
        if self.source is None or self.source.traced:
            self._trace = StepTrace(self._model, targets, len(labels), self._batch)

    def stop(self) -> None:
        self._batch.close()

    def finish(self, returned: Any) -> tuple[Tensor, Tensor | None]:
        """Return (N, K) logits, and the features that entered the head: their mean, where views are averaged."""
        self.stop()
        head, trace, calls, rows = self._head, self._trace, self._calls, len(self._labels)
        if head:
            if not calls:
                raise (
                    head.not_called()
                    if trace is None or trace.outputs
                    else NoLogits("The step calls no layer.")
                )
            for part, _ in () if head.pooled else calls:
                head.check_features(part, rows)
        source = self.source or self._find_source(returned)
        logits = returned if source.returned else named_logits(returned)
        if (
            logits is None
            and source.traced
            and trace
            and (decided := source.decided(trace, self._labels))
        ):
            logits = decided[-1].values
        if logits is None:
            if not self._outputs:
                raise UsageError(
                    f"`validation_step` does not call the same modules on every batch. {RETURN_LOGITS}"
                )
            logits, calls = self._outputs[0], calls[:1]
        logits = by_class(
            logits.logit(1e-7) if source.probability else logits,
            rows,
            head.num_classes if head else None,
        )
        if not head:
            return logits, None
        features = [head.pool(*call, logits) if head.pooled else call[0] for call in calls]
        return logits, finite(features[0] if len(features) == 1 else torch.stack(features).mean(0))

    def _find_source(self, returned: Any) -> LogitSource:
        assert self._trace is not None
        head = None if self._head is None or self._head.pooled else self._head
        source = self.source = find_source(
            self._trace, self._model, head, self._labels, returned, self._check
        )
        self._outputs = [
            seen.values for seen in self._trace.outputs if seen.module is source.module
        ]
        if source.module is not None:
            self._changes.enter_context(
                source.module.register_forward_hook(_UNCOMPILED(self._keep_output))
            )
        return source

    def _keep_features(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self._running and args:
            self._calls.append((args[0].detach(), output.detach()))

    def _keep_output(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._running and isinstance(logits := logits_field(output), Tensor):
            self._outputs.append(logits.detach().clone())  # the step may go on in place
