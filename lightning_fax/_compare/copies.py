"""Near copies among rows of features, which make held-out scores too good.

A row has a near copy if its nearest neighbour is far closer than the spacing of its next neighbours explains. That
spacing also gives the local dimension, so features with few dimensions, where close pairs are common, raise no alarm.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from lightning_fax._data.splits import Splits
from lightning_fax._util import draws

_NEAR, _FAR = 12, 36  # the ranks of the neighbours that show the ordinary spacing
_CHANCE = 1e-3  # that an ordinary neighbour lies as close as a copy must
_LEAST_DIMENSION = 2.5  # below this, a copy would have to be closer than float32 can tell
_SAMPLED, _MOST_ROWS = 400, 20_000
_NOTABLE = 0.05  # the share of validation rows with a copy, from which a note is due
_CHUNK = 256


def with_copies_checked(splits: Splits) -> Splits:
    """Add a note on near copies. Those within the validation data are kept together, unless the user gave units."""
    split = splits.full or splits.validation
    features, size = split.features, len(split.labels)
    if not splits.has_features or size <= _FAR:
        return splits
    sampled = _sample(size, _SAMPLED)
    radius, distances = _copy_radius(features, sampled)
    if split.units is not None:
        distances.masked_fill_(split.units[sampled, None] == split.units, math.inf)
    if (share := _share(distances, radius)) >= _NOTABLE:
        note = f"About {share:.0%} of the validation rows have a near copy among the other validation rows."
        if split.units is None and size <= _MOST_ROWS:
            splits = replace(
                splits, validation=replace(splits.validation, units=_linked(features))
            )
            note += " The copies that were found count as one sample."
        splits = splits.noting(
            f"{note} If several rows come from one patient, user or day, name that with `keep_together`, or these "
            "scores may be too good."
        )
    if (
        splits.training is not None and splits.full is None
    ):  # mirrored features are not those of any sample
        training = splits.training.features
        training = (
            training
            if len(training) <= _MOST_ROWS
            else training[_sample(len(training), _MOST_ROWS)]
        )
        distances = _distances(features[sampled], training)
        radius = _radius(distances) if len(training) > size else radius
        if (share := _share(distances, radius)) >= _NOTABLE:
            splits = splits.noting(
                f"About {share:.0%} of the validation rows have a near copy in the training data, so the validation "
                "scores may be too good. If they share a patient, user or day, split the data by that."
            )
    return splits


def _copy_radius(features: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return how close a copy of each of ``rows`` would be, and their distances to all other rows."""
    distances = _distances(features[rows], features).scatter_(1, rows[:, None], math.inf)
    return _radius(distances), distances


def _radius(distances: Tensor) -> Tensor:
    nearest = distances.topk(_FAR, largest=False).values
    near, far = nearest[:, _NEAR - 1], nearest[:, _FAR - 1]
    growth = float((far / near).log().nanmedian()) / math.log(
        _FAR / _NEAR
    )  # one over the local dimension
    return (
        near * min(0.5, (_CHANCE / _NEAR) ** growth) if growth < 1 / _LEAST_DIMENSION else 0 * near
    )


def _linked(features: Tensor) -> Tensor:
    """Return a number for each row, which rows share if a chain of near copies joins them."""
    pairs = []
    for rows in torch.arange(len(features)).split(_CHUNK):
        radius, distances = _copy_radius(features, rows)
        own, other = (distances < radius[:, None]).nonzero().T
        pairs += [torch.stack([rows[own], other]), torch.stack([other, rows[own]])]
    (first, second), units = torch.cat(pairs, 1), torch.arange(len(features))
    while not torch.equal(units, merged := units.scatter_reduce(0, first, units[second], "amin")):
        units = merged[merged]
    return units.unique(return_inverse=True)[1]


def _distances(rows: Tensor, others: Tensor) -> Tensor:
    """Each column is standardised first, so that one with large values does not decide alone."""
    sample = others[:: max(1, len(others) // 1000)]
    mean, scale = sample.mean(0), sample.std(0).nan_to_num()
    scale = scale.clamp_min(scale.median()).clamp_min(1e-12)
    return torch.cat(
        [torch.cdist((rows - mean) / scale, (part - mean) / scale) for part in others.split(4096)],
        1,
    )


def _share(distances: Tensor, radius: Tensor) -> float:
    return float((distances.amin(1) < radius).double().mean())


def _sample(size: int, most: int) -> Tensor:
    return torch.randperm(size, generator=draws.generator("copies"))[:most]
