"""Sampling rules for SelMix. A rule decides how often each pair of classes is drawn, given the pair's gain.

A rule is called with the K by K gain matrix, whose rows are anchors and whose columns are partners, and returns K by K
weights. Give one as ``sampling=`` to ``SelMixFineTune`` or ``fine_tune_head``.

Any function that returns finite, non-negative weights works too, and gets the gain on the host. The weights need not
sum to 1, and if all are 0, pairs are drawn uniformly. A rule's ``averaging`` attribute is the share of the previous
round's distribution that is kept. A rule without that attribute keeps 0.7.
"""

from torch import Tensor

from lightning_fax._util.checks import fraction, positive

__all__ = ["Proportional", "ScaledSoftmax", "Softmax"]

DEFAULT_AVERAGING = 0.7


class ScaledSoftmax:
    """Weigh pairs by softmax(s * G / max|G|), and leave out those whose gain G is not positive. This is the default.

    Dividing by the largest gain makes the rule independent of the scale of the network's features.

    Args:
        s: How strongly high gains are preferred. No drawn pair is more than exp(s) times as likely as another.
        averaging: The share of the previous round's distribution that is kept. It damps swings between rounds.

    Raises:
        ValueError: If ``s`` is not above 0, or ``averaging`` is not from 0 to 1.

    Examples:
        >>> import torch
        >>> ScaledSoftmax()(torch.tensor([[4.0, 2.0], [0.0, -1.0]]))
        tensor([[1.0000, 0.3679],
                [0.0000, 0.0000]])
    """

    def __init__(self, s: float = 2.0, *, averaging: float = DEFAULT_AVERAGING) -> None:
        self.s = positive("s", s)
        self.averaging = fraction("averaging", averaging)

    def __call__(self, gain: Tensor) -> Tensor:
        low, high = gain.aminmax()
        largest = high.maximum(-low)
        # The steps work in place, since the matrix is large with many classes.
        weights = (gain - high).div_(largest).mul_(self.s).exp_()
        return weights.masked_fill_(gain <= 0, 0)


class Proportional:
    """Weigh pairs in proportion to their gain, and leave out those whose gain is not positive.

    The scale of the features does not matter. Unlike with ``ScaledSoftmax``, one pair can be any number of times as
    likely as another.

    Args:
        averaging: The share of the previous round's distribution that is kept. It damps swings between rounds.

    Raises:
        ValueError: If ``averaging`` is not from 0 to 1.

    Examples:
        >>> import torch
        >>> Proportional()(torch.tensor([[4.0, 2.0], [0.0, -1.0]]))
        tensor([[4., 2.],
                [0., 0.]])
    """

    def __init__(self, *, averaging: float = DEFAULT_AVERAGING) -> None:
        self.averaging = fraction("averaging", averaging)

    def __call__(self, gain: Tensor) -> Tensor:
        return gain.clamp_min(0)


class Softmax:
    """Weigh pairs by softmax(s * G), and leave out those whose gain G is not positive, as SelMix's authors do.

    G grows with the square of the features' norm. On a network with large features, nearly every draw is therefore the
    same pair of classes. Under constraints, this rule gets G divided by 1 plus the largest Lagrange multiplier.

    Args:
        s: How strongly high gains are preferred.
        averaging: The share of the previous round's distribution that is kept. The paper keeps none.

    Raises:
        ValueError: If ``s`` is not above 0, or ``averaging`` is not from 0 to 1.

    Examples:
        >>> import torch
        >>> Softmax()(torch.tensor([[0.4, 0.2], [0.0, -0.1]]))
        tensor([[1.0000, 0.1353],
                [0.0000, 0.0000]])
    """

    def __init__(self, s: float = 10.0, *, averaging: float = 0.0) -> None:
        self.s = positive("s", s)
        self.averaging = fraction("averaging", averaging)

    def __call__(self, gain: Tensor) -> Tensor:
        weights = (gain - gain.max()).mul_(self.s).exp_()
        return weights.masked_fill_(gain <= 0, 0)
