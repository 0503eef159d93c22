"""Hydra, with a project laid out as lightning-hydra-template is. The template is no package, so these classes are ours.

As there, the network and a partial optimiser are hyperparameters, and the best checkpoint is the result.
"""

from pathlib import Path
from typing import Any, ClassVar

import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning.pytorch import LightningDataModule, LightningModule, seed_everything
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from benchmarks.projects._project import CLASSES, IMPORT, Project

_CONFIG = f"""
data:
  _target_: {__name__}.Images
  batch_size: 32
model:
  _target_: {__name__}.Classifier
  net: {{_target_: {__name__}.Net, width: 32}}
  optimizer: {{_target_: torch.optim.Adam, _partial_: true, lr: 0.003}}
  scheduler: {{_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, _partial_: true}}
callbacks:
  checkpoint:
    _target_: lightning.pytorch.callbacks.ModelCheckpoint
    monitor: val/acc
    mode: max
    save_last: true
  early_stopping:
    _target_: lightning.pytorch.callbacks.EarlyStopping
    monitor: val/acc
    mode: max
    patience: 100
  watch: {{_target_: benchmarks.projects._project.Watch}}
trainer:
  _target_: lightning.pytorch.Trainer
  accelerator: cpu
  enable_progress_bar: false
  enable_model_summary: false
  max_epochs: 20
"""


class Net(nn.Sequential):
    def __init__(self, width: int) -> None:
        hidden = [nn.Linear(3 * 16 * 16, width), nn.BatchNorm1d(width), nn.ReLU()]
        super().__init__(nn.Flatten(), *hidden, nn.Linear(width, CLASSES))


class Classifier(LightningModule):
    def __init__(self, net: nn.Module, optimizer: Any, scheduler: Any) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net
        self.accuracy = MulticlassAccuracy(CLASSES, average="micro")

    def model_step(self, batch: Any) -> tuple[Tensor, Tensor]:
        images, labels = batch
        logits = self.net(images)
        return F.cross_entropy(logits, labels), logits.argmax(1)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.model_step(batch)[0]

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        loss, predicted = self.model_step(batch)
        self.accuracy(predicted, batch[1])
        self.log_dict({"val/loss": loss, "val/acc": self.accuracy})

    def configure_optimizers(self) -> Any:
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = {"scheduler": self.hparams.scheduler(optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


class Images(LightningDataModule):
    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.splits: dict[str, TensorDataset] = {}

    def setup(self, stage: str) -> None:
        self.batch_size = self.hparams.batch_size
        if self.trainer is not None:
            self.batch_size //= self.trainer.world_size
        if not self.splits:
            self.splits = {
                name: TensorDataset(*one) for name, one in torch.load("data.pt").items()
            }

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["train"], self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["val"], self.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["test"], self.batch_size)


class Example(Project):
    package = "hydra-core"
    lines: ClassVar = {
        "FaX": [
            "+callbacks.fax={_target_: lightning_fax.AlphaScheduler, strategy: swap, "
            "focus: {_target_: lightning_fax.focus.Hide, region: [0, 0, 4, 4]}}"
        ],
        "SelMix": [
            "+callbacks.selmix={_target_: lightning_fax.SelMixFineTune, objective: min_recall, "
            "init_from: plain.ckpt, steps_per_epoch: 10}",
            "weights_only=False,",
        ],
        "audit": [IMPORT, "found = lf.audit(model, datamodule, groups=sites)"],
        "compare": [IMPORT, '(found := lf.compare(model, datamodule, "min_recall")).apply(model)'],
    }

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._tensors = {split: (rows.images(), rows.labels) for split, rows in self.rows.items()}
        torch.save(self._tensors, "data.pt")
        Path("train.yaml").write_text(_CONFIG)

    def fit(self, lines: list[str]) -> Any:
        """A line is an override for the command line, or else an argument of `fit`."""
        overrides = [line for line in lines if line.startswith("+")]
        arguments = " ".join(line for line in lines if line not in overrides)
        with initialize_config_dir(str(Path.cwd()), version_base="1.3"):
            config = compose("train", overrides)

        seed_everything(self.seed, verbose=False)
        model = instantiate(config.model)
        callbacks = [instantiate(one) for one in config.callbacks.values()]
        trainer = instantiate(config.trainer, callbacks=callbacks)
        trainer.fit(model, datamodule=instantiate(config.data), **eval(f"dict({arguments})"))
        best = trainer.checkpoint_callback.best_model_path
        model.load_state_dict(torch.load(best, weights_only=False)["state_dict"])
        return model

    def variables(self, model: Any) -> dict[str, Any]:
        return {"model": model, "datamodule": Images(batch_size=32)}

    @torch.no_grad()
    def predict(self, model: Any, split: str) -> Tensor:
        return model.eval().model_step(self._tensors[split])[1]

    def shortcut_in(self, batch: Any) -> Tensor:
        return batch[0][:, :, :4, :4]
