"""Rules that turn the gain matrix into the odds of each (anchor, partner) pair of classes.

Any function from the K by K gains to as many non-negative weights will do. The weights need not sum to 1, and where
they are all 0, pairs are drawn uniformly. A rule's ``averaging`` attribute, 0.7 if it has none, is the share of the
previous round's distribution that is kept.
"""

from torch import Tensor

from lightning_fax._core.checks import fraction, positive

__all__ = ["Proportional", "ScaledSoftmax", "Softmax"]

_AVERAGING = 0.7


class ScaledSoftmax:
    """The default: softmax(s * G / max|G|) over the positive gains. The scale of the features does not matter."""

    def __init__(self, s: float = 2.0, *, averaging: float = _AVERAGING) -> None:
        self.s, self.averaging = positive("s", s), fraction("averaging", averaging)

    def __call__(self, gain: Tensor) -> Tensor:
        low, high = gain.aminmax()
        return (gain - high).div_(high.maximum(-low)).mul_(self.s).exp_().masked_fill_(gain <= 0, 0)


class Proportional:
    """Odds in proportion to the positive gains: scale-free too, with no cap on the odds between pairs."""

    def __init__(self, *, averaging: float = _AVERAGING) -> None:
        self.averaging = fraction("averaging", averaging)

    def __call__(self, gain: Tensor) -> Tensor:
        return gain.clamp_min(0)


class Softmax:
    """The published rule: softmax(s * G), with no averaging.

    G grows with the square of the features' norm, so on some networks this puts all the mass on one pair.
    """

    def __init__(self, s: float = 10.0, *, averaging: float = 0.0) -> None:
        self.s, self.averaging = positive("s", s), fraction("averaging", averaging)

    def __call__(self, gain: Tensor) -> Tensor:
        return (gain - gain.max()).mul_(self.s).exp_()
