"""Measuring a fit's model on its first validation loader, over all ranks: in Lightning's loop, or in a pass of ours."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_fax._data import fields
from lightning_fax._data.columns import values_in
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.source import View
from lightning_fax._data.task import Task, refuse_class_minus_one
from lightning_fax._model.agreement import same_classes
from lightning_fax._model.collector import Batch, Collector
from lightning_fax._model.head import Head
from lightning_fax._model.passes import Pass
from lightning_fax._model.runner import Runner
from lightning_fax._model.step_logits import StepLogits
from lightning_fax._selmix.fit import Fit
from lightning_fax._selmix.held_out import ValidationRows
from lightning_fax._selmix.rounds import Measurement
from lightning_fax._util import ranks
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import first_of, half_precision


class Validation:
    """Collects the validation passes of one fit. With a focus, every pass sees the same swapped view.

    An error in Lightning's loop is held back until the end of the pass, when all ranks can stop together.
    """

    def __init__(self, fit: Fit, task: Task) -> None:
        self._trainer = fit.trainer
        self._pairs = fit.pairs
        self._layer = fit.head.layer
        self._task = task
        self.held_out = ValidationRows(fit)
        source = fit.pairs.source
        self._source = source
        loader = first_of(source.base.val_dataloader())
        own_units = values_in(getattr(loader, "dataset", None), "keep_together")
        self._has_units = source.layout.keep_together is not None or own_units is not None
        self._runner = Runner(fit.head.model, self._source, fit.trainer, layer=fit.head, task=task)
        self._step = StepLogits(fit.head.model, fit.head, fit.changes, fit.options.check_model)
        self._collectors: list[Collector] = []  # filled while Lightning's loop is followed
        self._seen_labels: set[int] = set()
        self._error: UsageError | None = None
        self._is_share: bool | None = None
        fit.changes.set(fit.pairs, "validation_view", None)
        if source.focusing:
            with self._runner:
                self._donors = source.focusing.donors(loader, self._runner.transferred)

    # Following Lightning's loop

    def start(self) -> None:
        self._pairs.validation_view = self._swapper()
        self._collectors = self._new_collectors(self.held_out.plan())

    def start_batch(self, batch: Any) -> None:
        if not self._collectors:
            return
        # This is a shallow copy, as the step may take fields out of its batch.
        self._batch = fields.replace(self._pairs.whole_batch(batch), {})
        targets = self._source.layout.targets(self._batch)
        labels = self._task.parse(targets).cpu()
        self._seen_labels.update(labels.tolist())
        try:
            self._task.check(labels[labels >= 0], "validation labels")
        except UsageError as error:
            self._hold_back(error)
            # This lets the user's step get to the end of the pass.
            targets.data = targets.clamp(0, self._task.num_classes - 1)
        self._step.start(targets, labels, self._task)

    def end_batch(self, returned: Any) -> None:
        if not self._collectors:
            return
        try:
            self._add(self._collectors, self._step.finish(returned), self._batch)
        except UsageError as error:
            self._hold_back(error)

    def finish(self) -> Measurement | None:
        """Return what Lightning's pass gave, or None if it was not followed."""
        collectors = self._collectors
        if not collectors:
            return None
        self._collectors = []
        self._pairs.validation_view = None
        with ranks.failing_together(self._trainer):
            if self._error:
                raise self._error
            refuse_class_minus_one(self._seen_labels)
        self._join_ranks(collectors)
        return self._measurement_of(*collectors)

    # Passes of our own

    def measure(self) -> Measurement:
        """Return what a pass outside Lightning's loop gives."""
        plan = self.held_out.plan()
        collectors = self._new_collectors(plan)
        self._collect(plan, collectors, lambda outputs: outputs)
        return self._measurement_of(*collectors)

    def rows(self, of_head: bool = False) -> Outputs:
        """Return the rows of a pass with the step's logits.

        With ``of_head``, they have the head's own logits if those rank the classes alike. Offsets go into the head's
        bias, so they must be tuned on its scale.
        """
        weight = self._layer.weight.detach()
        linear = Head(weight.float(), self._layer.bias.detach().float())

        def with_head_logits(outputs: Outputs) -> Outputs:
            # They take the place of the features, which would need far more memory.
            return Outputs.of(outputs.targets, outputs.logits, linear.logits(outputs))

        plan = self.held_out.plan()
        collector = Collector(self._source, plan, "rows")
        self._collect(plan, [collector], with_head_logits)
        found = collector.outputs()
        assert found.logits is not None and found.features is not None
        half = half_precision(self._trainer) is not None or weight.element_size() == 2
        use_head = of_head and same_classes(found.features, found.logits, half=half, ranked=True)
        targets = replace(found.targets, task=self._task)
        return Outputs.of(targets, found.features if use_head else found.logits)

    def _collect(
        self, plan: Pass, collectors: list[Collector], convert: Callable[[Outputs], Outputs]
    ) -> None:
        with ranks.failing_together(self._trainer), self._runner:
            for batch in self._runner.run(plan.batches, view=self._swapper(), scored=True):
                self._add(collectors, convert(batch.outputs), batch.data)
        self._join_ranks(collectors)

    # What both have in common

    def _new_collectors(self, plan: Pass) -> list[Collector]:
        """Return the collector of the counts and, where rows belong together, one for each row's prediction."""
        kinds = ["counts", "predictions"] if self._has_units else ["counts"]
        return [Collector(self._source, plan, keep) for keep in kinds]

    def _join_ranks(self, collectors: list[Collector]) -> None:
        for collector in collectors:
            if collector.is_share is None:
                collector.is_share = self._is_share
            collector.join_ranks(self._trainer)
            self._is_share = collector.is_share

    def _swapper(self) -> View | None:
        """Return the view of one pass."""
        focusing = self._source.focusing
        if focusing is None:
            return None
        indices = itertools.count()
        return lambda batch: focusing.swapped_batch(batch, next(indices), self._donors)

    def _add(self, collectors: list[Collector], outputs: Outputs, data: Any) -> None:
        for collector in collectors:
            batch = collector.add(Batch(outputs, data, kept=outputs.labels >= 0))
            self._source.layout.require_groups(batch.outputs.targets.groups is not None)

    def _measurement_of(self, counter: Collector, rows: Collector | None = None) -> Measurement:
        counts = counter.counts()
        counts.task = self._task  # which has the class names
        if rows is None:
            return Measurement(counts)
        return Measurement(counts, replace(rows.targets(), task=self._task), rows.predicted())

    def _hold_back(self, error: UsageError) -> None:
        if self._trainer.world_size == 1:
            raise error
        self._error = self._error or error
