"""Near copies among rows of features, which make held-out scores too good.

A row has a near copy if its nearest neighbour is far closer than the spacing of its next neighbours explains. That
spacing also gives the local dimension, so features with few dimensions, where close pairs are common, raise no alarm.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from lightning_fax._data.outputs import Outputs
from lightning_fax._data.splits import Splits
from lightning_fax._util import draws

# The ranks of the two neighbours that show the ordinary spacing.
_NEAR = 12
NEIGHBOURS = 36
_CHANCE = 1e-3  # that an ordinary neighbour lies as close as a copy must
_LEAST_DIMENSION = 2.5  # below this, a copy would have to be closer than float32 can tell
_SAMPLED = 400  # validation rows whose copies are sought
_MOST_ROWS = 20_000  # that are linked to their copies, or searched for those of another split
_NOTABLE = 0.05  # the share of validation rows with a copy, from which a note is due
_PLAIN_COPY = 0.25  # of the ordinary spacing; chance allows this from about 7 dimensions on
_RELABELLED = 0.02  # the share of copies that may have another label
_CHUNK = 256


def with_copies_checked(splits: Splits) -> Splits:
    """Return the splits with a note on any near copies within the validation data.

    Those are then kept together, unless the user gave ``keep_together``.
    """
    split = splits.full or splits.validation
    features = split.features
    units = split.targets.units
    if features is None or len(split) <= NEIGHBOURS:
        return splits

    sampled = _sample(len(split), _SAMPLED)
    distances = _distances_to_rest(features, sampled)
    radius = copy_radius(distances)
    if units is not None:
        distances.masked_fill_(units[sampled, None] == units, math.inf)
    share = _share_with_copy(distances, radius)
    if share >= _NOTABLE:
        note = (
            f"About {share:.0%} of the validation rows have a near copy among the other "
            "validation rows."
        )
        if units is None and len(split) <= _MOST_ROWS:
            linked = splits.validation.with_targets(units=_linked(features))
            splits = replace(splits, validation=linked)
            note += " The copies that were found count as one sample."
        splits = splits.noting(
            f"{note} If several rows come from one patient, user or day, name that with "
            "`keep_together`, or these scores may be too good."
        )

    return splits


def near_copies(rows: Outputs, training: Outputs, equal: Tensor) -> Tensor:
    """Return a mask of the rows that have a near copy in the training data, if enough of them are plain copies.

    Honest rows can lie close together too. In a table, those that differ in a single measurement have few dimensions
    around them, and often another label. Short texts that say the same in other words are common in new data as well,
    but few of them lie as close as a plain copy does.

    Args:
        rows: The held-out rows.
        training: The training rows.
        equal: A mask of the rows that have an exact twin there, and so have been judged already.
    """
    found = torch.zeros_like(equal)
    others = (~equal).nonzero()[:, 0]
    if len(training) > _MOST_ROWS:
        training = training[_sample(len(training), _MOST_ROWS)]
    features = rows.features
    trained = training.features
    if features is None or trained is None or min(len(others), len(trained)) <= NEIGHBOURS:
        return found

    def copies_of(chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return which of the chosen rows have a copy, which have a plain one, and each one's nearest training row."""
        distances = scaled_distances(features[chosen], trained)
        # The larger split has the closer neighbours, which a copy must beat.
        spacing = distances if len(trained) > len(rows) else _distances_to_rest(features, chosen)
        radius = copy_radius(spacing)
        plain_radius = _PLAIN_COPY * spacing.kthvalue(_NEAR).values
        least, nearest = distances.min(1)
        has_copy = (least < radius) & (radius >= plain_radius)
        return has_copy, has_copy & (least < plain_radius), nearest

    sampled = others[_sample(len(others), _SAMPLED)]
    has_copy, is_plain, nearest = copies_of(sampled)
    differs = (rows.labels[sampled] != training.labels[nearest]).reshape(len(sampled), -1).any(1)
    if is_plain.double().mean() >= _NOTABLE and differs[has_copy].double().mean() <= _RELABELLED:
        found[others] = torch.cat([copies_of(chosen)[0] for chosen in others.split(_SAMPLED)])
    return found


def copy_radius(distances: Tensor) -> Tensor:
    """Return how close a copy of each row would be, given its distances to ``NEIGHBOURS`` other rows or more."""
    nearest = distances.topk(NEIGHBOURS, largest=False).values
    near = nearest[:, _NEAR - 1]
    far = nearest[:, -1]
    inverse_dimension = float((far / near).log().nanmedian()) / math.log(NEIGHBOURS / _NEAR)
    if inverse_dimension < 1 / _LEAST_DIMENSION:
        return near * min(0.5, (_CHANCE / _NEAR) ** inverse_dimension)
    return 0 * near


def _linked(features: Tensor) -> Tensor:
    """Return a number for each row, which rows share if a chain of near copies joins them."""
    from scipy.sparse import csr_array, vstack
    from scipy.sparse.csgraph import connected_components

    are_copies = []
    for rows in torch.arange(len(features)).split(_CHUNK):
        distances = _distances_to_rest(features, rows)
        are_copies.append(csr_array((distances < copy_radius(distances)[:, None]).numpy()))
    _, units = connected_components(vstack(are_copies), directed=False)
    return torch.from_numpy(units).long()


def _distances_to_rest(features: Tensor, rows: Tensor) -> Tensor:
    """Return the distances from each of ``rows`` to all rows, with infinity for the distance to itself."""
    return scaled_distances(features[rows], features).scatter_(1, rows[:, None], math.inf)


def scaled_distances(rows: Tensor, others: Tensor) -> Tensor:
    """Return the distances from ``rows`` to ``others``, after standardising so that no column decides alone."""
    sample = others[:: max(1, len(others) // 1000)]
    mean = sample.mean(0)
    scale = sample.std(0).nan_to_num()
    scale = scale.clamp_min(scale.median()).clamp_min(1e-12)
    rows = (rows - mean) / scale
    return torch.cat([torch.cdist(rows, (part - mean) / scale) for part in others.split(4096)], 1)


def _share_with_copy(distances: Tensor, radius: Tensor) -> float:
    return float((distances.amin(1) < radius).double().mean())


def _sample(size: int, most: int) -> Tensor:
    return torch.randperm(size, generator=draws.generator("copies"))[:most]
