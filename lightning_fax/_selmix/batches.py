"""Building every batch that SelMix needs, with the user's own data set and ``collate_fn``."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data import fields
from lightning_fax._data.groups import GroupKey
from lightning_fax._data.relay import fetch
from lightning_fax._data.row_keys import groups_in_batch
from lightning_fax._data.task import OneClass
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError


@dataclasses.dataclass(frozen=True)
class BatchBuilder:
    """Builds batches in the loader's workers. A request is an ``operator.methodcaller`` for one of its methods.

    Attributes:
        dataset: The training data set.
        collate: The training loader's ``collate_fn``.
        layout: Where samples and batches keep what.
        template: The index of a training sample that lends its form to the items of the pool.
        pool: The unlabeled pool, or None.
    """

    dataset: Any
    collate: Any
    layout: fields.Layout
    template: int
    pool: Any = None

    @property
    def datasets(self) -> list[Any]:
        return [self.dataset, self.pool]

    def __getitem__(self, request: Callable[["BatchBuilder"], Any]) -> Any:
        return request(self)

    def plain(self, indices: list[int]) -> Any:
        """Return an ordinary training batch."""
        return self.collate(fetch(self.dataset, indices))

    def pairs(self, indices: list[int], pooled: list[bool], labels: list[int]) -> Any:
        """Return a batch whose rows alternate between anchor and partner. Each partner has its anchor's targets.

        Args:
            indices: Each row's index.
            pooled: Whether that index points into the pool.
            labels: The labels that the rows must turn out to have. A pool item has its anchor's.
        """
        rows = list(zip(indices, pooled, strict=True))
        labelled = iter(fetch(self.dataset, [index for index, in_pool in rows if not in_pool]))
        samples: list[Any] = []
        for index, in_pool in rows:
            if in_pool:
                samples.append(_as_labelled(self.pool[index], samples[-1], self.layout))
            else:
                samples.append(next(labelled))
        batch = self.collate(samples)
        _check_labels(labels_in_batch(batch, self.layout).tolist(), labels)
        targets = {
            key: _repeat_anchors(fields.get(batch, key, "target_key"))
            for key in self.layout.target_keys
        }
        return fields.replace(batch, targets)

    def of_pool(self, indices: list[int]) -> Any:
        """Return pool items in the form of a training batch. Every row has the template's targets."""
        items = fetch(self.pool, indices)
        return self.collate([_as_labelled(item, self._template, self.layout) for item in items])

    def reordered(self, indices: list[int], orders: list[list[int]]) -> list[Any]:
        """Load some samples once, and return a batch of them in each of several orders."""
        samples = fetch(self.dataset, indices)
        batches = []
        for order in orders:
            with draws.isolated():
                batches.append(self.collate(copy.deepcopy([samples[row] for row in order])))
        return batches

    def labels(self, indices: list[int]) -> Tensor:
        """Return the samples' labels. Each is collated alone, so a ``collate_fn`` that sorts cannot mix them up."""
        batches = (self.collate([sample]) for sample in fetch(self.dataset, indices))
        return torch.cat([labels_in_batch(batch, self.layout) for batch in batches])

    def groups(self, indices: list[int]) -> list[GroupKey] | None:
        """Return the samples' groups. A ``collate_fn`` that sorts is refused later, by ``pairs``."""
        return groups_in_batch(self.layout, self.plain(indices))

    @cached_property
    def _template(self) -> Any:
        return fetch(self.dataset, [self.template])[0]


def labels_in_batch(batch: Any, layout: fields.Layout) -> Tensor:
    return OneClass().parse(layout.targets(batch))


def _as_labelled(item: Any, labelled: Any, layout: fields.Layout) -> Any:
    """Return a pool item as a sample like ``labelled``, with that sample's targets. Its own label is never read."""
    if not all(fields.has(labelled, key) for key in layout.target_keys):
        raise UsageError(
            "With `unlabeled`, `target_key` must also pick the target from a single sample, but "
            "`collate_fn` renames or moves the fields. Give samples the fields that batches have."
        )
    group_keys = [key for key in layout.group_keys if layout.has_extra(labelled, key)]
    borrowed = {fields.locate(labelled, key) for key in (*layout.target_keys, *group_keys)}
    if dataclasses.is_dataclass(labelled) and type(item) is type(labelled):
        return fields.replace(item, {key: fields.get(labelled, key) for key in borrowed})

    needed: list[Any] = [key for key in fields.keys_of(labelled) if key not in borrowed]
    if isinstance(item, Mapping) and isinstance(labelled, Mapping):
        if all(key in item for key in needed):
            return fields.replace(labelled, {key: item[key] for key in needed})
    else:
        has_fields = _is_sample(item, labelled, needed)
        if has_fields and len(item) == len(labelled):
            return fields.replace(labelled, {key: item[key] for key in needed})
        if len(needed) == 1:
            (key,) = needed
            return fields.replace(labelled, {key: _field_near(item, key) if has_fields else item})
    raise UsageError(
        f"Items of the unlabeled pool need the fields {needed} that labelled samples have besides "
        "their targets. Give them the labelled samples' form, with any placeholder for the target."
    )


def _is_sample(item: Any, labelled: Any, needed: list[Any]) -> bool:
    """Return whether a tuple or a list holds fields, and is not a bare input such as a list of token ids."""
    if not isinstance(item, tuple | list) or not isinstance(labelled, tuple | list):
        return False
    if not isinstance(labelled[needed[0]], tuple | list):
        return True
    return isinstance(_field_near(item, needed[0]), tuple | list)


def _field_near(item: Any, position: int) -> Any:
    """Return a field of a pool item, or its last one if it is too short because it has no target."""
    return item[min(position, len(item) - 1)]


def _check_labels(found: list[int], drawn: list[int]) -> None:
    if found == drawn:
        return
    if sorted(found) == sorted(drawn):
        raise UsageError(
            "`collate_fn` reorders the samples, as sorting by length does, which scrambles "
            "anchors and partners. Keep their order (`pack_padded_sequence` takes "
            "`enforce_sorted=False`)."
        )
    raise UsageError(
        f"A batch holds the labels {found[:8]}... where {drawn[:8]}... were drawn. Either "
        "`collate_fn` mixes or drops samples, which must be off, or the labels change more than "
        "once an epoch, or the data set's `targets` or your `labels=` are not its samples' labels."
    )


def _repeat_anchors(targets: Any) -> Any:
    if isinstance(targets, Tensor):
        return targets[::2].repeat_interleave(2, dim=0)
    return [target for target in targets[::2] for _ in range(2)]
