"""What six well-known projects do, each in a few lines. `benchmarks/projects` runs the projects themselves.

Each likeness is a `Net` on the blobs, with `fit(callbacks)`, the `data()` that its user would hand to `audit`
or `compare`, and `predict(rows)`, which is how the project itself would classify rows of the blobs.
"""

import copy
from collections import UserDict
from functools import partial
from types import SimpleNamespace

import lightning.pytorch as L
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from tests.support import Net, blobs

ROWS = {"train": blobs((40, 16, 8)), "val": blobs((30, 30, 30), 1), "test": blobs((20, 20, 20), 2)}
QUIET = {
    "accelerator": "cpu",
    "max_epochs": 2,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def network():
    net = Net()
    return nn.Sequential(net.body, net.head)


class Likeness:
    keys = {}  # noqa: RUF012  (what the user must say where the inputs have no usual name)
    first_inputs = None

    def training_step(self, batch, batch_idx):
        if self.first_inputs is None:
            self.first_inputs = self.inputs(batch).clone()
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD([one for one in self.parameters() if one.requires_grad], 0.01)

    def loader(self, split):
        return DataLoader(ROWS[split], 32, shuffle=split == "train", collate_fn=self.collate)

    def data(self):
        return {split: self.loader(split) for split in ROWS}

    def predict(self, rows):
        return self.eval().logits(self.collate(list(rows))).argmax(1)


class Scaling(L.LightningDataModule):
    """It normalises on the device, and only inside a Trainer's stages."""

    def setup(self, stage):
        splits = ["test"] if stage == "test" else ["train", "val"]
        for split in splits:
            setattr(self, split, [{"image": 255 * x + 9, "label": y} for x, y in ROWS[split]])

    def on_after_batch_transfer(self, batch, dataloader_idx):
        run = self.trainer
        if run and (run.training or run.validating or run.sanity_checking or run.testing):
            return {**batch, "image": (batch["image"] - 9) / 255}
        return batch

    def train_dataloader(self):
        return DataLoader(self.train, 32, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.val, 32)

    def test_dataloader(self):
        return DataLoader(self.test, 32)


class TorchGeo(Likeness, L.LightningModule):
    """Dict batches, and a step that checks the type of `trainer.datamodule`."""

    def __init__(self):
        super().__init__()
        self.model = network()

    def inputs(self, batch):
        return batch["image"]

    def loss(self, batch):
        assert isinstance(self.trainer.datamodule, Scaling)
        return F.cross_entropy(self.model(batch["image"]).squeeze(1), batch["label"])

    def data(self):
        return Scaling()

    def predict(self, rows):
        return self.eval().model(rows.tensors[0]).argmax(1)

    def fit(self, callbacks):
        L.Trainer(callbacks=callbacks, **QUIET).fit(self, Scaling())


class Lightly(Likeness, pl.LightningModule):
    """`pytorch_lightning`, loaders passed to `fit`, file names in the batch, and a schedule over all steps."""

    def __init__(self):
        super().__init__()
        self.model, self.classification_head = network()

    def collate(self, rows):
        return default_collate([(x, y, f"{float(x[0])}.png") for x, y in rows])

    def inputs(self, batch):
        return batch[0]

    def logits(self, batch):
        with torch.no_grad():
            features = self.model(batch[0]).flatten(start_dim=1)
        return self.classification_head(features)

    def loss(self, batch):
        return F.cross_entropy(self.logits(batch), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.classification_head.parameters(), 0.01)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def fit(self, callbacks):
        run = pl.Trainer(callbacks=callbacks, **QUIET)
        run.fit(self, self.loader("train"), self.loader("val"))


class Tabular(Likeness, pl.LightningModule):
    """Inputs under unusual names, labels in a column, sliced logits, and a reload of the best checkpoint."""

    keys = {"input_key": "continuous"}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.backbone, self.head = network()

    def collate(self, rows):
        samples = [
            {"target": y[None], "continuous": x, "categorical": torch.Tensor()} for x, y in rows
        ]
        return default_collate(samples)

    def inputs(self, batch):
        return batch["continuous"]

    def forward(self, batch):
        features = self.backbone(batch["continuous"])
        return {"logits": self.head(features), "backbone_features": features}

    def logits(self, batch):
        return self(batch)["logits"]

    def loss(self, batch):
        return F.cross_entropy(self.logits(batch)[:, 0:3], batch["target"][:, 0])

    def fit(self, callbacks):
        own = [
            pl.callbacks.EarlyStopping("val_loss"),
            pl.callbacks.ModelCheckpoint(monitor="val_loss"),
        ]
        run = pl.Trainer(callbacks=callbacks + own, **QUIET)
        run.fit(self, self.loader("train"), self.loader("val"))
        self.load_state_dict(torch.load(run.checkpoint_callback.best_model_path)["state_dict"])


class Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class Geometric(Likeness, L.LightningModule):
    """A batch is an object with a row for each node, and the last layer is no `nn.Linear`."""

    def __init__(self):
        super().__init__()
        self.gnn, head = network()
        self.head = Linear(head)

    def collate(self, rows):
        x, y = default_collate(rows)
        owners = torch.arange(len(y)).repeat_interleave(2 + (x[:, 4] > 0))
        loops = torch.arange(len(owners)).expand(2, -1)
        return {"x": x[owners], "edge_index": loops, "y": y, "batch": owners}

    def inputs(self, batch):
        return batch["x"]

    def logits(self, batch):
        nodes = self.gnn(batch["x"])[batch["edge_index"][0]]
        sums = nodes.new_zeros(len(batch["y"]), 8).index_add(0, batch["batch"], nodes)
        return self.head(sums / batch["batch"].bincount()[:, None])

    def loss(self, batch):
        return F.cross_entropy(self.logits(batch), batch["y"])

    def fit(self, callbacks):
        data = L.LightningDataModule()
        data.train_dataloader = partial(self.loader, "train")
        data.val_dataloader = partial(self.loader, "val")
        data.test_dataloader = None
        L.Trainer(callbacks=callbacks, **QUIET).fit(self, data)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.original_module = network().requires_grad_(False)
        trained = copy.deepcopy(self.original_module).requires_grad_()
        self.modules_to_save = nn.ModuleDict({"default": trained})

    def forward(self, pixel_values, labels):
        logits = self.modules_to_save["default"](self.body(pixel_values))
        return SimpleNamespace(logits=logits, loss=F.cross_entropy(logits, labels))


class Peft(Likeness, L.LightningModule):
    """The module has the loaders. The network computes the loss, from a head that has an unused twin."""

    def __init__(self):
        super().__init__()
        self.network = Adapted()

    def collate(self, rows):
        return UserDict(zip(("pixel_values", "labels"), default_collate(rows), strict=True))

    def inputs(self, batch):
        return batch["pixel_values"]

    def logits(self, batch):
        return self.network(**batch).logits

    def loss(self, batch):
        return self.network(**batch).loss

    def train_dataloader(self):
        return self.loader("train")

    def val_dataloader(self):
        return self.loader("val")

    def fit(self, callbacks):
        L.Trainer(callbacks=callbacks, **QUIET).fit(self)


class Hydra(Likeness, L.LightningModule):
    """The network and a partial optimiser are pickled into each checkpoint, and the best of those is the result."""

    collate = staticmethod(default_collate)

    def __init__(self, net, optimizer):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net

    def inputs(self, batch):
        return batch[0]

    def logits(self, batch):
        return self.net(batch[0])

    def loss(self, batch):
        return F.cross_entropy(self.logits(batch), batch[1])

    def configure_optimizers(self):
        return self.hparams.optimizer(params=self.trainer.model.parameters())

    def fit(self, callbacks):
        saver = L.callbacks.ModelCheckpoint(monitor="val_loss", save_last=True)
        run = L.Trainer(callbacks=[saver, *callbacks], **QUIET)
        run.fit(self, self.loader("train"), self.loader("val"))
        best = torch.load(run.checkpoint_callback.best_model_path, weights_only=False)
        assert not any(one._forward_hooks for one in best["hyper_parameters"]["net"].modules())
        self.load_state_dict(best["state_dict"])


LIKENESSES = {
    "torchgeo": TorchGeo,
    "lightly": Lightly,
    "tabular": Tabular,
    "geometric": Geometric,
    "peft": Peft,
    "hydra": lambda: Hydra(network(), partial(torch.optim.SGD, lr=0.01)),
}
