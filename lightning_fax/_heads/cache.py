"""Each sample's features, computed once."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_fax._core.checks import UsageError
from lightning_fax._scoring import limits
from lightning_fax._scoring.head import Head
from lightning_fax._scoring.logits import by_class, in_range, ranks_alike
from lightning_fax._scoring.runner import Runner, first_loader
from lightning_fax._scoring.statistics import finite
from lightning_fax._scoring.tap import HeadTap
from lightning_fax._selmix.audit import ClassifierAudit
from lightning_fax._selmix.wrapper import SelMixDataModule

_USE_CALLBACK = "`fine_tune_head` trains the head as the whole classifier; use the SelMixFineTune callback instead."


@dataclass(frozen=True)
class Split:
    features: Tensor
    labels: Tensor


@dataclass(frozen=True)
class FeatureCache:
    """On the host, in float32, or float64 for such a head."""

    training: Split
    validation: Split
    pool: Tensor | None


def build_cache(runner: Runner, head: Head, data: SelMixDataModule, try_out: Any) -> FeatureCache:
    """``try_out`` gets the validation split, and may raise before the long passes."""
    training, pool = data._training_set(), data._pool()
    loader = first_loader(data.val_dataloader())
    held_out = len(loader.dataset) if hasattr(getattr(loader, "dataset", None), "__len__") else 0
    pooled = 0 if pool is None else len(pool)
    dtype = torch.promote_types(head.layer.weight.dtype, torch.float32)
    samples = len(training.indices) + pooled + 2 * held_out  # validation batches are joined, which holds them twice
    limits.check_memory(
        samples * head.layer.in_features * dtype.itemsize,
        f"The cache of {head.layer.in_features:,} features a sample",
        "Use the SelMixFineTune callback, which keeps none, or a Subset of the data or the pool.",
    )
    with ExitStack() as undo:
        reader = _Reader(runner, HeadTap(head, undo), dtype)
        parts = list(reader.read(runner.progress(loader, "Validation features")))
        if not parts:
            raise UsageError("SelMix steers by the validation data, but the validation loader gave no batch.")
        validation = Split(torch.cat([part.features for part in parts]), torch.cat([part.labels for part in parts]))
        del parts
        try_out(validation)
        batches = training.one_pass(training.batches, training.indices, runner.title("Training features"))
        labelled = reader.read_all(batches, len(training.indices))
        if pool is None:
            return FeatureCache(labelled, validation, None)
        batches = data._pool_batches(torch.arange(pooled), runner.title("Pool features"))
        return FeatureCache(labelled, validation, reader.read_all(batches, pooled).features)


class _Reader:
    def __init__(self, runner: Runner, tap: HeadTap, dtype: torch.dtype) -> None:
        self._runner, self._tap, self._dtype = runner, tap, dtype
        self._audited = False

    def read_all(self, batches: Iterable[Any], size: int) -> Split:
        features = torch.empty(size, self._tap.head.layer.in_features, dtype=self._dtype)
        labels, done = torch.empty(size, dtype=torch.long), 0
        for part in self.read(batches):
            rows = slice(done, done := done + len(part.labels))
            features[rows], labels[rows] = part.features, part.labels
        return Split(features[:done], labels[:done])

    def read(self, batches: Iterable[Any]) -> Iterator[Split]:
        head = self._tap.head
        for batch in batches:
            if not self._audited:
                self._runner.check(batch)
            with ExitStack() as watch:
                audit = None if self._audited else ClassifierAudit(head, watch)
                self._tap.record()
                logits, labels = self._runner.run(batch)
            calls = self._tap.disarm()
            features = finite(self._tap.features(calls, len(labels)))
            if len(calls) > 1:
                raise head.problem(f"is called {len(calls)} times a batch", _USE_CALLBACK)
            if audit is not None:
                audit.check_choice()
                audit.check_logits(_USE_CALLBACK)
                self._audited = True
            own = by_class(calls[0].output, len(labels))
            if logits.shape != own.shape or (audit is not None and not ranks_alike(own, logits)):
                raise head.problem("gives other logits than the model does", _USE_CALLBACK)
            yield Split(features.cpu().to(self._dtype), in_range(labels.cpu(), head.num_classes))
