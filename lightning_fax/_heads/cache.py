"""Each sample's features, computed once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_fax._core.checks import UsageError
from lightning_fax._scoring import limits
from lightning_fax._scoring.replace_head import check_linear
from lightning_fax._scoring.runner import Runner, whole_loader
from lightning_fax._selmix.pair_source import PairSource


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


def build_cache(runner: Runner, source: PairSource, try_out: Callable[[Split], None]) -> FeatureCache:
    """``try_out`` gets the validation split, and may raise before the long passes."""
    assert runner.head is not None
    training, pool, loader = source.training, source.pool(), whole_loader(source.base.val_dataloader())
    held_out = len(loader.dataset) if hasattr(getattr(loader, "dataset", None), "__len__") else 0
    pooled = 0 if pool is None else len(pool)
    dtype, width = torch.promote_types(runner.head.layer.weight.dtype, torch.float32), runner.head.width
    samples = len(training.indices) + pooled + 2 * held_out  # validation batches are joined, which holds them twice
    limits.check_memory(
        samples * width * dtype.itemsize,
        f"The cache of {width:,} features a sample",
        "Use the SelMixFineTune callback, which keeps none, or a Subset of the data or the pool.",
    )

    def parts(batches: Iterable[Any], title: str, check: bool = False) -> Iterator[Split]:
        for read in runner.read(batches, f"{title} features"):
            assert read.features is not None and runner.head is not None
            if check:
                check_linear(runner.head, read)
            yield Split(read.features.cpu().to(dtype), read.labels)

    def joined(batches: Iterable[Split], size: int) -> Split:
        features, labels, done = torch.empty(size, width, dtype=dtype), torch.empty(size, dtype=torch.long), 0
        for part in batches:
            rows = slice(done, done := done + len(part.labels))
            features[rows], labels[rows] = part.features, part.labels
        return Split(features[:done], labels[:done])

    found = list(parts(loader, "Validation", check=True))
    if not found:
        raise UsageError("SelMix steers by the validation data, but the validation loader gave no batch.")
    validation = joined(found, sum(len(part.labels) for part in found))
    del found
    try_out(validation)
    batches = training.one_pass(training.batches, training.indices, None)
    labelled = joined(parts(batches, "Training"), len(training.indices))
    if pool is None:
        return FeatureCache(labelled, validation, None)
    return FeatureCache(
        labelled, validation, joined(parts(source.pool_batches(torch.arange(pooled)), "Pool"), pooled).features
    )
