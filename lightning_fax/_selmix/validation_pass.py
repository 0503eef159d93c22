"""Measuring one round from inside Lightning's own validation loop."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_fax._core.checks import UsageError
from lightning_fax._lightning import ranks
from lightning_fax._lightning.trainer import first_of
from lightning_fax._scoring import logits as _logits
from lightning_fax._scoring.statistics import Statistics, finite
from lightning_fax._scoring.tap import Call, HeadTap
from lightning_fax._selmix.audit import ClassifierAudit

_RETURN_LOGITS = 'Return the final logits from `validation_step`, as {"logits": logits}, and SelMix scores those.'


class ValidationPass:
    """Follows the first validation loader. With several ranks, a mistake is held until all can stop together."""

    def __init__(
        self, trainer: Trainer, tap: HeadTap, caller: _logits.Caller, audit: bool, check_forward: bool
    ) -> None:
        self._trainer, self._tap, self._caller = trainer, tap, caller
        self._to_audit, self._check_forward = audit, check_forward
        self._statistics = Statistics(tap.head.num_classes, tap.head.layer.in_features)
        self._sampler = _distributed_sampler(trainer.val_dataloaders)
        self._rows_left = _real_rows(self._sampler)
        self._watch = ExitStack()
        self._audit: ClassifierAudit | None = None
        self._labels: Tensor | None = None
        self._error: UsageError | None = None

    def start_batch(self, batch: Any) -> None:
        size = self._tap.head.num_classes
        self._labels = self._caller.labels(batch)
        try:
            _logits.in_range(self._labels, size, "validation labels")
        except UsageError as error:
            self._hold(error)
            targets = self._caller.targets(batch)
            targets.data = targets.clamp(0, size - 1)  # lets the user's step get to the end of the pass
        if self._to_audit:
            self._audit, self._to_audit = ClassifierAudit(self._tap.head, self._watch), False
        self._tap.record()

    def end_batch(self, batch: Any, outputs: Any) -> None:
        self.close()
        calls, audit, self._audit = self._tap.disarm(), self._audit, None
        if self._error is None and self._labels is not None:
            try:
                self._count(batch, self._labels, calls, outputs, audit)
            except UsageError as error:
                self._hold(error)

    def finish(self) -> Statistics:
        """Return the statistics of all ranks."""
        trainer, statistics = self._trainer, self._statistics
        ranks.raise_together(trainer, self._error)
        # Without a DistributedSampler, each rank may have been given the whole set. It then counts once.
        sharded = self._sampler is not None or len(set(ranks.gathered(trainer, float(statistics.sums.sum())))) > 1
        if sharded:
            statistics.confusion = ranks.summed(trainer, statistics.confusion)
            statistics.sums = ranks.summed(trainer, statistics.sums)
        return statistics

    def close(self) -> None:
        self._watch.close()

    def _count(
        self, batch: Any, labels: Tensor, calls: list[Call], outputs: Any, audit: ClassifierAudit | None
    ) -> None:
        head, rows = self._tap.head, len(labels)
        features = finite(self._tap.features(calls, rows))
        if audit:
            audit.check_choice()
        logits = _returned_logits(outputs, rows, head.num_classes)
        if logits is None:
            if len(calls) > 1:
                raise head.problem(
                    f"is called {len(calls)} times a batch, as by test-time augmentation", _RETURN_LOGITS
                )
            if audit:
                audit.check_logits(_RETURN_LOGITS)
            logits = _logits.by_class(calls[0].output, rows)
        if audit and self._check_forward:
            self._compare_forward(batch, calls)
        real = int(min(rows, self._rows_left))
        self._rows_left -= real
        self._statistics.add(labels[:real], _logits.predictions(logits)[:real], features[:real])

    def _compare_forward(self, batch: Any, calls: list[Call]) -> None:
        """Pseudo-labels come from our own call of the model, which must feed the head as the user's step does."""
        self._tap.record()
        with self._trainer.precision_plugin.forward_context():
            self._caller.logits(self._tap.head.model, batch, self._tap.head.num_classes)
        ours = self._tap.disarm()
        if not any(a.features.allclose(b.features, rtol=0.05, atol=0.05) for a in ours for b in calls):
            raise UsageError(
                "Calling the model on the inputs gives other features than `validation_step` does, so pseudo-labels "
                "would be wrong. Pass `forward=`, a function (model, batch) that prepares the inputs as the step does."
            )

    def _hold(self, error: UsageError) -> None:
        if self._trainer.world_size == 1:
            raise error
        self._error = self._error or error


def _returned_logits(outputs: Any, rows: int, num_classes: int) -> Tensor | None:
    if isinstance(outputs, Mapping) and "logits" in outputs:
        return _logits.by_class(outputs, rows, num_classes)
    if isinstance(outputs, Tensor) and outputs.is_floating_point() and outputs.shape == (rows, num_classes):
        return outputs
    return None


def _distributed_sampler(loaders: Any) -> DistributedSampler | None:
    first = first_of(loaders)
    samplers = (getattr(first, "sampler", None), getattr(getattr(first, "batch_sampler", None), "sampler", None))
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


def _real_rows(sampler: Any) -> float:
    """Return how many of this rank's rows come before the duplicates with which the sampler evens out the ranks."""
    if sampler is None or len(sampler) * sampler.num_replicas != sampler.total_size:
        return math.inf
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
