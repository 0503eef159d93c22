"""Building batches of pairs, and of the unlabeled pool, with the user's own data set and ``collate_fn``."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fax._data import fields
from lightning_fax._data.logits import labels_of
from lightning_fax._data.relay import fetch
from lightning_fax._selmix.training_set import PlainBatches
from lightning_fax._util.checks import UsageError


class PairRequest(NamedTuple):
    indices: list[int]
    labels: list[int]  # what the rows must turn out to hold
    pooled: list[bool]


@dataclass(frozen=True)
class PairBatches:
    """Rows alternate anchor, partner, and each partner carries its anchor's targets."""

    labelled: PlainBatches
    pool: Any
    layout: fields.Layout

    @property
    def datasets(self) -> list[Any]:
        return [self.labelled.dataset, self.pool]

    def __getitem__(self, request: PairRequest | list[int]) -> Any:
        if isinstance(request, list):
            return self.labelled[request]
        indices, labels, pooled = request
        own = iter(
            fetch(
                self.labelled.dataset,
                [i for i, is_pooled in zip(indices, pooled, strict=True) if not is_pooled],
            )
        )
        samples: list[Any] = []
        for index, is_pooled in zip(indices, pooled, strict=True):
            samples.append(
                as_labelled(self.pool[index], samples[-1], self.layout) if is_pooled else next(own)
            )
        batch = self.labelled.collate(samples)
        _check_labels(labels_of(self.layout.targets(batch)).tolist(), labels)
        targets = {key: fields.get(batch, key, "target_key") for key in self.layout.target_keys}
        return fields.replace(
            batch, {key: _repeat_anchor_targets(value) for key, value in targets.items()}
        )


@dataclass(frozen=True)
class PoolBatches:
    """Pool items in the form of labelled batches. Every row has the same borrowed target."""

    pool: Any
    labelled: PlainBatches
    template: int
    layout: fields.Layout

    @property
    def datasets(self) -> list[Any]:
        return [self.labelled.dataset, self.pool]

    @cached_property
    def _sample(self) -> Any:
        return fetch(self.labelled.dataset, [self.template])[0]

    def __getitem__(self, indices: list[int]) -> Any:
        return self.labelled.collate(
            [as_labelled(item, self._sample, self.layout) for item in fetch(self.pool, indices)]
        )


def as_labelled(item: Any, labelled: Any, layout: fields.Layout) -> Any:
    """Return a pool item as a sample like ``labelled``, with that sample's targets. Its own label is never read."""
    if not all(fields.has(labelled, key) for key in layout.target_keys):
        raise UsageError(
            "With `unlabeled`, `target_key` must also pick the target from a single sample, but `collate_fn` renames "
            "or moves the fields. Give samples the fields that batches have."
        )
    targets = {fields.locate(labelled, key) for key in layout.target_keys}
    targets |= {
        fields.locate(labelled, key)
        for key in layout.group_keys
        if layout.has_extra(labelled, key)
    }
    needed = [key for key in fields.keys_of(labelled) if key not in targets]
    if isinstance(item, Mapping) and isinstance(labelled, Mapping):
        if all(key in item for key in needed):
            return fields.replace(labelled, {key: item[key] for key in needed})
    elif dataclasses.is_dataclass(labelled) and type(item) is type(labelled):
        return fields.replace(item, {key: fields.get(labelled, key) for key in targets})
    elif _is_sample(item, labelled, needed) and len(item) == len(labelled):
        return fields.replace(labelled, {key: item[key] for key in needed})
    elif len(needed) == 1:
        wrapped = _is_sample(item, labelled, needed)
        return fields.replace(
            labelled, {needed[0]: item[min(int(needed[0]), len(item) - 1)] if wrapped else item}
        )
    raise UsageError(
        f"Items of the unlabeled pool need the fields {needed} that labelled samples have besides their targets. "
        "Give them the labelled samples' form, with any placeholder for the target."
    )


def _is_sample(item: Any, labelled: Any, needed: list[fields.Key]) -> bool:
    """Whether a tuple or list holds fields, as opposed to being a bare input, such as a list of token ids."""
    if not isinstance(item, tuple | list) or not isinstance(labelled, tuple | list):
        return False
    inputs = labelled[int(needed[0])]
    return not isinstance(inputs, tuple | list) or isinstance(
        item[min(int(needed[0]), len(item) - 1)], tuple | list
    )


def _check_labels(found: list[int], drawn: list[int]) -> None:
    if found == drawn:
        return
    if sorted(found) == sorted(drawn):
        raise UsageError(
            "`collate_fn` reorders the samples, as sorting by length does, which scrambles anchors and partners. "
            "Keep their order (`pack_padded_sequence` takes `enforce_sorted=False`)."
        )
    raise UsageError(
        f"A batch holds the labels {found[:8]}... where {drawn[:8]}... were drawn. Either `collate_fn` mixes or drops "
        "samples, which must be off, or the labels change more than once an epoch, or the data set's `targets` or your "
        "`labels=` are not its samples' labels."
    )


def _repeat_anchor_targets(targets: Any) -> Any:
    if isinstance(targets, Tensor):
        return torch.repeat_interleave(targets[::2], 2, dim=0)
    return [target for target in targets[::2] for _ in range(2)]
