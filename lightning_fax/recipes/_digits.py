"""scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI), which need no download."""

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax._util import draws
from lightning_fax._util.checks import positive
from lightning_fax.recipes._colored_digits import colorize
from lightning_fax.recipes._long_tail import split_by_class, tail_sizes

_SMALLEST_CLASS = 174


def load_digits() -> tuple[Tensor, Tensor]:
    """Return the images, (N, 8, 8) in [0, 1], and their labels."""
    from sklearn import datasets

    images, labels = datasets.load_digits(return_X_y=True)
    return torch.tensor(images, dtype=torch.float32).view(-1, 8, 8) / 16, torch.tensor(labels)


class _Digits(LightningDataModule):
    def __init__(self, train_counts: list[int], val_size: int, batch_size: int, seed: int) -> None:
        super().__init__()
        self.train_counts = train_counts
        self.batch_size = batch_size
        self.seed = seed
        self.class_names = [f"digit {k}" for k in range(10)]
        images, labels = load_digits()
        test_size = _SMALLEST_CLASS - max(train_counts) - val_size
        splits = split_by_class(labels, [train_counts, [val_size] * 10, [test_size] * 10], seed)
        self.train_set, self.val_set, self.test_set = (
            self._dataset(images[rows], labels[rows], split)
            for split, rows in zip(("train", "val", "test"), splits, strict=True)
        )

    def _dataset(self, images: Tensor, labels: Tensor, split: str) -> TensorDataset:
        return TensorDataset(images[:, None], labels)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, batch_size=256)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test_set, batch_size=256)

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()


class ColoredDigits(_Digits):
    """Digits coloured as in Colored MNIST: by their class in training, and at random in the other splits.

    Each class has 110 training, 14 validation and 50 test images.

    Args:
        variance: The variance of each colour channel around the class's mean. A lower one makes the shortcut stronger.
        batch_size: The number of images in a training batch.
        seed: Decides the split and the colours.

    Raises:
        ValueError: If ``variance`` is not above 0.

    Examples:
        >>> images, labels = next(iter(ColoredDigits().train_dataloader()))
        >>> images.shape
        torch.Size([64, 3, 8, 8])
    """

    def __init__(self, *, variance: float = 0.02, batch_size: int = 64, seed: int = 0) -> None:
        self.variance = positive("variance", variance)
        super().__init__([110] * 10, 14, batch_size, seed)

    def _dataset(self, images: Tensor, labels: Tensor, split: str) -> TensorDataset:
        coloring = "biased" if split == "train" else "ten_means"
        return colorize(images, labels, coloring, self.variance, draws.generator(self.seed, split))


class LongTailedDigits(_Digits):
    """Gray digits whose training set falls from 74 zeros to a few nines.

    Each class has 50 validation and 50 test images.

    Args:
        imbalance: How many times more training images the first class has than the last.
        batch_size: The number of images in a training batch.
        seed: Decides the split.

    Examples:
        >>> counts = LongTailedDigits(imbalance=20).train_counts
        >>> counts[0], counts[-1]
        (74, 3)

    Raises:
        ValueError: If the imbalance is below 1, or leaves the last class no image.
    """

    def __init__(self, *, imbalance: float = 20, batch_size: int = 64, seed: int = 0) -> None:
        super().__init__(tail_sizes(74, imbalance, 10), 50, batch_size, seed)
