"""A user's plain module and data with several labels a sample."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

NAMES = ["joy", "anger", "grief", "pride"]
SHARES = torch.tensor([0.4, 0.2, 0.08, 0.1])


def tagged(rows, seed=0, signal=(3.0, 3.0, 3.0, 3.0)):
    """Return inputs and labels. Column k is raised for label k, and the last two columns are noise."""
    rng = torch.Generator().manual_seed(seed)
    labels = (torch.rand(rows, 4, generator=rng) < SHARES).float()
    return torch.randn(rows, 6, generator=rng) + F.pad(
        labels * torch.tensor(signal), (0, 2)
    ), labels


def biased_logits(inputs):
    """What `Tagger` gives: each label's own column, with a threshold that suits only the first."""
    return 2 * inputs[:, :4] - torch.tensor([3.0, 7.0, 9.0, 0.5])


class Tagger(LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 4)
        with torch.no_grad():
            self.head.weight.copy_(2 * torch.eye(4, 6))
            self.head.bias.copy_(biased_logits(torch.zeros(1, 6))[0])

    def forward(self, x):
        return self.head(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.binary_cross_entropy_with_logits(
            self(x), y.nan_to_num().clamp_min(0), (y >= 0).float()
        )

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Tags(LightningDataModule):
    class_names = NAMES

    def __init__(self, batch_size: int = 100):
        super().__init__()
        self.batch_size = batch_size
        self.train_set, self.val_set, self.test_set = (
            TensorDataset(*tagged(400, seed)) for seed in range(3)
        )

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test_set, self.batch_size)
