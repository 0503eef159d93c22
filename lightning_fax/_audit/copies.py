"""Matching the samples of one split with their near copies in another."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._compare.copies import _FAR, _radius

_IDENTICAL = 2e-3  # the distance that rounding alone may give
_CHUNK = 256


def near_copies(
    fingerprints: Tensor, others: Tensor, max_distance: float
) -> dict[int, tuple[int, float]]:
    """Return, for each row with a near copy among ``others``, that copy's row and their cosine similarity.

    A copy lies within ``max_distance`` at unit length, and far closer than the row's ordinary neighbours do. The second
    condition keeps samples that are all much alike, such as handwritten ones, from being taken for copies.
    """
    own, others, found = F.normalize(fingerprints.float()), F.normalize(others.float()), {}
    for rows in torch.arange(len(own)).split(_CHUNK):
        similarities = own[rows] @ others.T
        (close,) = (_distance(similarities.amax(1)) <= max(max_distance, _IDENTICAL)).nonzero().T
        if len(close) == 0:
            continue
        nearest, places = similarities[close].topk(min(_FAR, len(others)))
        distances = _distance(nearest)
        radius = _radius(distances) if len(others) >= _FAR else max_distance / 2
        for row in (
            ((distances[:, 0] < radius) | (distances[:, 0] <= _IDENTICAL)).nonzero()[:, 0].tolist()
        ):
            found[int(rows[close[row]])] = int(places[row, 0]), min(float(nearest[row, 0]), 1.0)
    return found


def _distance(similarity: Tensor) -> Tensor:
    return (2 - 2 * similarity).clamp_min(0).sqrt()
