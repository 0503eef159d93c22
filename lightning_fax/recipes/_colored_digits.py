"""Digits whose colour gives away the class in training, and not at test time."""

import math

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import MNIST

from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError, choice, count, positive

# The class colours of Kim et al. (2019), for the digits 0 to 9.
MEANS = (
    (220, 20, 60),
    (0, 128, 128),
    (253, 233, 16),
    (0, 149, 182),
    (237, 145, 33),
    (145, 30, 188),
    (70, 240, 240),
    (250, 197, 187),
    (210, 245, 60),
    (128, 0, 0),
)
TEST_COLORINGS = ("ten_means", "average")
_INK = 128  # a pixel of MNIST that is brighter than this belongs to the digit


def colorize(
    gray: Tensor, labels: Tensor, coloring: str, variance: float, generator: torch.Generator
) -> TensorDataset:
    """Multiply gray images (N, H, W) in [0, 1] by colours from a normal truncated to [0, 1].

    Its mean is the class's colour ("biased"), a random class's ("ten_means") or the "average" of the ten.
    """
    palette = torch.tensor(MEANS, dtype=torch.float64) / 255
    if coloring == "average":
        means = palette.mean(0).expand(len(labels), 3)
    elif coloring == "biased":
        means = palette[labels]
    else:
        means = palette[torch.randint(10, labels.shape, generator=generator)]
    std = math.sqrt(variance)
    low = torch.special.ndtr(-means / std)
    high = torch.special.ndtr((1 - means) / std)
    uniform = torch.rand(means.shape, generator=generator, dtype=torch.float64)
    quantiles = low + (high - low) * uniform
    colors = (means + std * torch.special.ndtri(quantiles)).clamp(0, 1).float()
    return TensorDataset(gray[:, None] * colors[:, :, None, None], labels)


def uncolored(images: Tensor) -> Tensor:
    """Return the digits of ``ColoredMNIST`` in white, as they were before they got a colour.

    As a focus, this removes all of the colour. ``focus.Grayscale`` leaves its brightness, which still tells the class.

    Args:
        images: A batch of shape (N, 3, H, W), in which the background is exactly 0.

    Returns:
        A batch of the same shape, with 1 in all channels of every other pixel.

    Examples:
        >>> uncolored(torch.tensor([0.5, 0.0, 0.2]).view(1, 3, 1, 1)).flatten()
        tensor([1., 1., 1.])
    """
    return (images > 0).any(1, keepdim=True).to(images).expand_as(images)


class ColoredMNIST(LightningDataModule):
    """Colored MNIST (Kim et al., 2019), on the digits of LeCun, Cortes and Burges. Each split is one tensor.

    The digits are flat, as Kim's are: a pixel has the digit's one colour or is black.

    Args:
        root: Where torchvision finds MNIST, or downloads it to.
        variance: The variance of each colour channel around the class's mean. The paper goes from 0.02 (a strong
            bias) to 0.05 in steps of 0.005.
        test_coloring: "ten_means" colours each held-out digit around a random class's mean, "average" around the
            average of the ten.
        train_size: How many training images to use. By default, all that validation leaves.
        val_size: How many training images to hold out and colour like the test set. The paper holds out none.
        batch_size: The number of images in a batch.
        seed: Decides the colours and the split.

    Raises:
        ValueError: If an argument is out of range, or ``train_size`` and ``val_size`` ask for more than MNIST has.

    Examples:
        >>> ColoredMNIST("data", variance=0.03, val_size=5000).test_coloring  # MNIST is downloaded when a fit starts
        'ten_means'
    """

    def __init__(
        self,
        root: str = "data",
        *,
        variance: float = 0.02,
        test_coloring: str = "ten_means",
        train_size: int | None = None,
        val_size: int = 0,
        batch_size: int = 128,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.root = root
        self.batch_size = batch_size
        self.seed = seed
        self.variance = positive("variance", variance)
        self.test_coloring = choice("test_coloring", test_coloring, TEST_COLORINGS)
        self.train_size = None if train_size is None else count("train_size", train_size)
        self.val_size = count("val_size", val_size, low=0)

    def prepare_data(self) -> None:
        self._digits(train=False, download=True)

    def train_dataloader(self) -> DataLoader:
        return self._loader("train", "biased")

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader("val", self.test_coloring) if self.val_size else []

    def test_dataloader(self) -> DataLoader:
        return self._loader("test", self.test_coloring)

    def _digits(self, train: bool, download: bool = False) -> tuple[Tensor, Tensor]:
        digits = MNIST(self.root, train=train, download=download)
        return digits.data, digits.targets

    def _loader(self, split: str, coloring: str) -> DataLoader:
        images, labels = self._digits(train=split != "test")
        rows = torch.arange(len(labels))
        if split != "test":
            train_size = self.train_size or len(labels) - self.val_size
            if not 0 < train_size <= len(labels) - self.val_size:
                raise UsageError(
                    f"`train_size` and `val_size` ask for more than the {len(labels)} training "
                    "images."
                )
            order = torch.randperm(len(labels), generator=draws.generator(self.seed, "split"))
            rows = order[:train_size] if split == "train" else order[-self.val_size :]
        generator = draws.generator(self.seed, split)
        digits = (images[rows] > _INK).float()
        colored = colorize(digits, labels[rows], coloring, self.variance, generator)
        return DataLoader(colored, batch_size=self.batch_size, shuffle=split == "train")
