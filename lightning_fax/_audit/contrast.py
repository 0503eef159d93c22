"""Testing whether two sets of rows come from one source, where rows may have weights and belong together."""

import torch
from torch import Tensor

from lightning_fax._data.outputs import Outputs
from lightning_fax._data.targets import FOLDS, dealing_order
from lightning_fax._util import draws

_LEVEL = 0.01  # of the classifier's test, and of all slices together
_FLIPS = 499
_PENALTY = 1.0  # for standardised features, and weights that add up to 2
# With much data, a difference can be certain and still too small to act on.
_LEAST_AUC = 0.55
_LEAST_GAP = 0.1


class Contrast:
    """Compares the rows of two sides, by a linear classifier and by slices.

    Args:
        features: A row for each sample.
        weights: Positive for the new rows, and adding up to 1. Negative for the others, and adding up to -1.
        units: A number from 0 for each row. Rows with the same number are not independent.
        slices: A table of slices by rows.

    Attributes:
        auc: The classifier's cross-fitted ROC AUC.
        p_value: How often one source would give a classifier that separates the sides as well.
        gaps: How much commoner each slice is in the new rows, or 0 where that is small or may be chance.
        differs: Whether the classifier or a slice shows a difference.
    """

    def __init__(self, features: Tensor, weights: Tensor, units: Tensor, slices: Tensor) -> None:
        from sklearn.metrics import roc_auc_score
        from sklearn.preprocessing import StandardScaler

        self._weights = weights
        self._units = units
        sizes = weights.abs()
        self._scaler = StandardScaler().fit(features, sample_weight=sizes)

        # The folds' scores depend on each other, so the usual test of an AUC gives false alarms.
        # The classifier is therefore fitted again with the sides of random units exchanged. In a
        # ridge regression, each such fit is only one more column of targets.
        flips = torch.randn(len(units), 1 + _FLIPS, generator=draws.generator("shift"))
        flips[:, 0] = 1
        sides = (flips[units] * weights[:, None]).sign().double()
        folds = dealing_order((weights > 0).long(), units) % FOLDS
        scores = torch.zeros_like(sides)
        for fold in folds.unique():
            held = folds == fold
            fitted = self._fit(features[~held], sides[~held], sizes[~held])
            scores[held] = self._standardised(features[held]) @ fitted
        self._coefficients = self._fit(features, sides[:, 0], sizes)

        separations = (scores * sides * sizes[:, None]).sum(0)
        self.auc = float(roc_auc_score(weights > 0, scores[:, 0], sample_weight=sizes))
        self.p_value = float((separations >= separations[0]).double().mean())
        self.gaps = torch.tensor([self._gap(members, len(slices)) for members in slices])
        self.differs = (self.auc >= _LEAST_AUC and self.p_value <= _LEVEL) or bool(self.gaps.any())

    def scores(self, features: Tensor) -> Tensor:
        """Return a number for each row, which is positive if the classifier takes it for a new one."""
        return self._standardised(features) @ self._coefficients

    def _standardised(self, features: Tensor) -> Tensor:
        return torch.as_tensor(self._scaler.transform(features.double()))

    def _fit(self, features: Tensor, sides: Tensor, sizes: Tensor) -> Tensor:
        from sklearn.linear_model import ridge_regression

        rows = self._standardised(features)
        return torch.as_tensor(ridge_regression(rows, sides, _PENALTY, sample_weight=sizes).T)

    def _gap(self, members: Tensor, tests: int) -> float:
        gap = self._weights[members].sum()
        if abs(gap) < _LEAST_GAP:
            return 0.0
        share = self._weights[members].abs().sum() / 2
        error = self._units.bincount(self._weights * (members.float() - share)).norm()
        p_value = 2 * torch.special.ndtr(-abs(gap) / error)
        return float(gap) if p_value * tests <= _LEVEL else 0.0


def compared_features(outputs: Outputs) -> Tensor:
    """Return, on the host, the values by which rows are compared: the head's features, or else the logits."""
    values = outputs.logits if outputs.features is None else outputs.features
    assert values is not None
    return values.float().cpu().nan_to_num(0, 0, 0)


def linked_units(features: Tensor, known: Tensor) -> Tensor:
    """Return each row's unit, as a number from 0. ``known`` has those that the data gives, and -1 for the other rows.

    A row of an unknown unit joins its nearest neighbour. Copies, and a few pictures of one object, then count once.
    """
    from scipy.sparse.csgraph import connected_components

    distances = torch.cdist(features, features).fill_diagonal_(torch.inf)
    # Many identical rows must not become one unit. With symmetric noise, they form small ones.
    noise = torch.rand(distances.shape, generator=draws.generator("neighbours"))
    distances += 1e-3 * (noise + noise.T)
    is_nearest = distances.argmin(1, keepdim=True) == torch.arange(len(known))
    links = torch.where(known[:, None] < 0, is_nearest, known[:, None] == known)
    return torch.as_tensor(connected_components(links)[1]).long()
