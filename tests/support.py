"""A user's plain module and data, which know nothing of the package, and a few probes."""

import copy
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import SelMixDataModule, SelMixFineTune

ROOT = Path(__file__).parent.parent
TRAIN_COUNTS, VAL_COUNTS = (120, 30, 6), (60, 55, 50)


def blobs(counts, seed=0):
    """Overlapping classes. Column k is raised for class k, in shuffled rows of six columns."""
    rng = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    labels = labels[torch.randperm(len(labels), generator=rng)]
    return TensorDataset(
        torch.randn(len(labels), 6, generator=rng) + 2 * F.one_hot(labels, 6), labels
    )


class Data(LightningDataModule):
    """By default, the three splits are separate draws. A validation set that is given also serves as test data."""

    def __init__(self, train=None, val=None, batch_size=16, **train_options):
        super().__init__()
        self.train_set = blobs(TRAIN_COUNTS) if train is None else train
        self.val_set = blobs(VAL_COUNTS, 1) if val is None else val
        self.test_rows = blobs(VAL_COUNTS, 3) if val is None else val
        self.batch_size, self.train_options = batch_size, train_options

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=self.batch_size, **self.train_options)

    def val_dataloader(self):
        return DataLoader(
            self.val_set, batch_size=64, collate_fn=self.train_options.get("collate_fn")
        )

    def test_dataloader(self):
        return DataLoader(
            self.test_rows, batch_size=64, collate_fn=self.train_options.get("collate_fn")
        )

    def predict_dataloader(self):
        return self.val_dataloader()


class Net(LightningModule):
    """Starts as a fair classifier of the blobs that neglects the last class."""

    def __init__(self, classes: int = 3, bias: bool = True, lr: float = 0.05):
        super().__init__()
        self.lr = lr
        self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.LeakyReLU(0.5))
        self.head = nn.Linear(8, classes, bias)
        with torch.no_grad():
            self.body[0].weight.copy_(torch.eye(8, 6))
            self.body[0].bias.copy_(torch.arange(8) > 5)
            self.head.weight.copy_(torch.eye(classes, 8))
            self.head.weight[-1, -1] = -2
            if bias:
                self.head.bias.copy_(torch.arange(classes) * -0.1)

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self(x), y)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, y = batch
        self.log("val_loss", F.cross_entropy(self(x), y), sync_dist=True)

    def test_step(self, batch, batch_idx):
        x, y = batch
        self.log("test_accuracy", (self(x).argmax(1) == y).float().mean())

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


class Seen(Callback):
    """Keeps a copy of each batch as the module gets it."""

    def __init__(self):
        self.train, self.positions, self.held_out = [], [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.train.append(
            copy.deepcopy(batch) if isinstance(batch, dict) else [_copied(part) for part in batch]
        )
        self.positions.append((trainer.current_epoch, index))

    def on_validation_batch_start(self, trainer, module, batch, *_):
        self.held_out.append(batch)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def inputs(self, epoch=None):
        return torch.cat(
            [
                b[0]
                for b, at in zip(self.train, self.positions, strict=True)
                if epoch in (None, at[0])
            ]
        )


def _copied(part):
    return part.detach().clone() if isinstance(part, torch.Tensor) else part


class Interrupt(Callback):
    def __init__(self, step, error=RuntimeError):
        self.step, self.error = step, error

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise self.error("interrupted")


def trainer(*callbacks, **options):
    defaults = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    defaults.update(accelerator="cpu", devices=1, max_epochs=3)
    return Trainer(callbacks=list(callbacks), **{**defaults, **options})


def tune(
    model, data=None, *callbacks, objective="min_recall", options=None, wrapper=None, **settings
):
    """Fine-tune for a few short rounds, and return the callback. Offsets are off, as they would hide bad rounds."""
    selmix = SelMixFineTune(objective, **{"verbose": False, "offsets": False, **settings})
    wrapped = SelMixDataModule(data or Data(), **{"steps_per_epoch": 5, **(wrapper or {})})
    trainer(selmix, *callbacks, **(options or {})).fit(model, wrapped)
    return selmix


def confusion_of(model, dataset, classes=3):
    """The oracle: scikit-learn on the model's own predictions."""
    from sklearn.metrics import confusion_matrix

    x, y = dataset.tensors
    clone = copy.deepcopy(model).eval()
    predicted = clone(x.to(next(clone.parameters()).dtype)).argmax(1)
    return torch.tensor(confusion_matrix(y, predicted, labels=range(classes)))


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def same_weights(left, right):
    return left.keys() == right.keys() and all(
        torch.equal(left[name], right[name]) for name in left
    )


def condition(model):
    """All that must be handed back as it came."""
    modules = [
        (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
    ]
    return modules, [parameter.requires_grad for parameter in model.parameters()]
