"""Augmentation of small 8-bit images, (C, H, W)."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2


def normalize(image: Tensor) -> Tensor:
    return image / 63.75 - 2


def shift_and_flip(image: Tensor) -> Tensor:
    return normalize(_shifted(image, flip=True))


class Views:
    """FixMatch's two views: a weak one, and a strong one with RandAugment and a cut-out square."""

    def __init__(self, flip: bool = True) -> None:
        self.flip = flip
        self.distort = v2.RandAugment(num_ops=2, magnitude=10)

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        strong = normalize(self.distort(_shifted(image, self.flip)))
        size = image.shape[-1]
        top, left = torch.randint(size, (2,)).tolist()
        reach = size // 4
        strong[:, max(top - reach, 0) : top + reach, max(left - reach, 0) : left + reach] = 0
        return normalize(_shifted(image, self.flip)), strong


def _shifted(image: Tensor, flip: bool) -> Tensor:
    height, width = image.shape[-2:]
    reach = width // 8
    top, left = torch.randint(2 * reach + 1, (2,)).tolist()
    moved = F.pad(image, (reach,) * 4)[:, top : top + height, left : left + width]
    return moved.flip(-1) if flip and torch.rand(()) < 0.5 else moved
