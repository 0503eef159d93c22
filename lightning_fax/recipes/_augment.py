"""Augmentation of small 8-bit images, (C, H, W)."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2


def normalize(image: Tensor) -> Tensor:
    return image / 63.75 - 2


def weak_view(image: Tensor, flip: bool) -> Tensor:
    return normalize(_shifted(image, flip))


class Views:
    """FixMatch's two views. The strong one has three distortions and a cut-out square, each of a random size."""

    def __init__(self, flip: bool) -> None:
        self.flip = flip
        self.distortions = [v2.RandAugment(num_ops=1, magnitude=step) for step in range(31)]

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        strong = _shifted(image, self.flip)
        for magnitude in torch.randint(len(self.distortions), (3,)).tolist():
            strong = self.distortions[magnitude](strong)
        strong = normalize(strong)
        size = image.shape[-1]
        top, left = torch.randint(size, (2,)).tolist()
        reach = int(torch.randint(size // 4 + 1, ()))
        strong[:, max(top - reach, 0) : top + reach, max(left - reach, 0) : left + reach] = 0
        return weak_view(image, self.flip), strong


def _shifted(image: Tensor, flip: bool) -> Tensor:
    height, width = image.shape[-2:]
    reach = width // 8
    top, left = torch.randint(2 * reach + 1, (2,)).tolist()
    moved = F.pad(image, (reach,) * 4)[:, top : top + height, left : left + width]
    return moved.flip(-1) if flip and torch.rand(()) < 0.5 else moved
