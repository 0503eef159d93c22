"""Telling the inputs that are unlike anything that a rule was tuned on.

Two things are judged, each by its Mahalanobis distance from the validation data. The direction of the features shows
what the model makes of an input. But a fine-tuned network gives blank frames and other photos quite ordinary features,
so an image's brightness, colour and sharpness are judged too.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data.outputs import Outputs
from lightning_fax._data.targets import FOLDS
from lightning_fax._util import draws

_FEWEST_ROWS = 20
_MOST_ROWS = 5000
_RANK = 32  # the directions with a variance of their own; all others share one
_SHRINKAGE = 0.1  # of the mean variance, which is added to that of each direction
_FALSE_ALARMS = 0.005  # of the rows from the same source; half of the 1% that is promised


@dataclass(frozen=True)
class Envelope:
    """The region in which nearly all rows of some data lie.

    Attributes:
        mean: Each column's mean.
        scale: Each column's spread.
        directions: The main directions of the standardised rows, each scaled by the share of it that is ordinary.
        limit: The largest squared distance that is inside.
    """

    mean: Tensor
    scale: Tensor
    directions: Tensor
    limit: float = math.inf

    @classmethod
    def fit(cls, rows: Tensor, folds: Tensor, outside: float) -> "Envelope | None":
        """Return the envelope that leaves this share of new rows ``outside``, or None if the rows are too few."""
        chosen = torch.randperm(len(rows), generator=draws.generator("envelope"))[:_MOST_ROWS]
        chosen = chosen[rows[chosen].isfinite().all(1)]
        rows = rows[chosen]
        folds = folds[chosen]
        if len(rows) < _FEWEST_ROWS or len(folds.unique()) < FOLDS or not rows.std(0).any():
            return None
        unseen = [
            cls._around(rows[folds != fold]).distances(rows[folds == fold])
            for fold in range(FOLDS)
        ]
        return replace(cls._around(rows), limit=_limit(torch.cat(unseen), outside))

    @classmethod
    def _around(cls, rows: Tensor) -> "Envelope":
        mean = rows.mean(0)
        spread = rows.std(0)
        # A column that hardly varies must not decide alone.
        scale = (spread + 0.3 * spread.mean()).clamp_min(1e-12)
        standardised = (rows - mean) / scale
        with draws.seeded(0):
            _, lengths, directions = torch.svd_lowrank(standardised, min(_RANK, *rows.shape), 4)
        variances = lengths**2 / len(rows)
        least = _SHRINKAGE * standardised.square().mean() + 1e-12
        return cls(mean, scale, directions * (variances / (variances + least)).sqrt())

    def distances(self, rows: Tensor) -> Tensor:
        """Return each row's squared distance, up to a factor that all rows share."""
        standardised = (rows - self.mean.to(rows)) / self.scale.to(rows)
        ordinary = standardised @ self.directions.to(rows)
        return standardised.square().sum(1) - ordinary.square().sum(1)

    def excludes(self, rows: Tensor) -> Tensor:
        return ~(self.distances(rows) <= self.limit)  # NaN is outside too


@dataclass(frozen=True)
class Familiarity:
    """What the validation data was like, by its features and by its images' statistics, where those are known."""

    features: Envelope | None = None
    images: Envelope | None = None

    @classmethod
    def fit(cls, outputs: Outputs, image_statistics: Tensor | None = None) -> "Familiarity | None":
        """Return what these rows are like, or None if they show nothing of that."""
        features = images = None
        has_both = outputs.features is not None and image_statistics is not None
        outside = _FALSE_ALARMS / 2 if has_both else _FALSE_ALARMS
        if outputs.features is not None:
            features = Envelope.fit(_described(outputs.features), outputs.targets.folds(), outside)
        if image_statistics is not None:
            # The model may have run on some batches twice.
            distinct = image_statistics.unique(dim=0)
            images = Envelope.fit(distinct, torch.arange(len(distinct)) % FOLDS, outside)
        return cls(features, images) if features or images else None

    def is_unfamiliar(
        self, features: Tensor | None, image_statistics: Tensor | None = None
    ) -> Tensor:
        """Return a flag for each row, or a single False if nothing that was given can be judged."""
        found = torch.tensor(False)
        described = None if features is None else _described(features)
        for envelope, rows in (self.features, described), (self.images, image_statistics):
            if envelope and rows is not None and rows.shape[1] == len(envelope.mean):
                found = found | envelope.excludes(rows)
        return found

    def to_dict(self) -> dict[str, Any]:
        def plain(envelope: Envelope) -> dict[str, Any]:
            return {
                name: torch.as_tensor(value).tolist() for name, value in vars(envelope).items()
            }

        return {name: envelope and plain(envelope) for name, envelope in vars(self).items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Familiarity":
        def opened(plain: Mapping[str, Any]) -> Envelope:
            tensors = (torch.tensor(plain[name]) for name in ("mean", "scale", "directions"))
            mean, scale, directions = tensors
            return Envelope(mean, scale, directions, plain["limit"])

        return cls(**{name: plain and opened(plain) for name, plain in stored.items()})


def _described(features: Tensor) -> Tensor:
    """Return each row's direction, which tells more than the features do, and the logarithm of its length."""
    features = features.float()
    lengths = features.square().sum(1, keepdim=True).add(1e-12).sqrt()
    return torch.cat([features / lengths, lengths.log() / math.sqrt(features.shape[1])], 1)


def _limit(distances: Tensor, outside: float) -> float:
    """Return the distance that this share of the rows exceed, by an exponential fit to the largest logarithms.

    Few rows do not reach that far, and their fit is unsure, so its scale is raised by a standard error.
    """
    count = max(10, len(distances) // 50)
    largest = distances.clamp_min(1e-12).log().topk(count + 1).values
    scale = (largest[:-1] - largest[-1]).mean() * (1 + count**-0.5)
    return float((largest[-1] + scale * math.log(count / len(distances) / outside)).exp())
