"""A plain LightningModule around any network."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_fax._data.task import Task
from lightning_fax._scoring.metric import ObjectiveMetric
from lightning_fax._util.checks import choice
from lightning_fax._util.ranks import distributed_sampler, real_rows
from lightning_fax._util.trainer import first_of


class Classifier(LightningModule):
    """Cross-entropy training of ``network``. It knows nothing of FaX or SelMix.

    A batch is ``(inputs, targets, *covariates)``, and the network is called with the inputs and the covariates.

    Args:
        network: Maps inputs to logits.
        optimizer: "sgd" or "adam".
        lr: The learning rate.
        momentum: SGD's momentum.
        weight_decay: The L2 penalty.
        milestones: The epochs at which the rate is divided by 10.
        warmup_epochs: The epochs over which the rate rises to ``lr``.
        multilabel: Whether a sample has several labels. Its target is then a row of 0 and 1, with NaN or -1 where a
            label is unknown, and the loss is the binary cross-entropy of the known labels.
        freeze_norms: Keep the scale, the shift and the stored statistics of BatchNorm layers as they are, while each
            training step normalises by its own batch. SelMix's authors fine-tune in this way.

    Raises:
        ValueError: If the optimizer is unknown, or a number is out of its range.

    Examples:
        >>> model = Classifier(nn.Linear(4, 3), optimizer="adam", lr=1e-3)
        >>> model(torch.zeros(2, 4)).shape
        torch.Size([2, 3])
    """

    freeze_norms = False  # for a module that was pickled whole without it

    def __init__(
        self,
        network: nn.Module,
        *,
        optimizer: str = "sgd",
        lr: float = 0.01,
        momentum: float = 0.9,
        weight_decay: float = 5e-4,
        milestones: Sequence[int] = (),
        warmup_epochs: int = 0,
        multilabel: bool = False,
        freeze_norms: bool = False,
    ) -> None:
        super().__init__()
        self.network = network
        self.multilabel = multilabel
        self.optimizer = choice("optimizer", optimizer, ("sgd", "adam"))
        self.lr = lr
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.milestones = tuple(milestones)
        self.warmup_epochs = warmup_epochs
        self.freeze_norms = freeze_norms
        self._test_counts: ObjectiveMetric | None = None

    def forward(self, inputs: Tensor, *covariates: Tensor) -> Tensor:
        return self.network(inputs, *covariates)

    def __prepare_scriptable__(self) -> nn.Module:
        """Give TorchScript the bare network, since it cannot compile the ``*covariates`` of ``forward``."""
        if type(self).forward is not Classifier.forward:
            return self
        return getattr(self.network, "__prepare_scriptable__", lambda: self.network)()

    def setup(self, stage: str) -> None:
        if self.freeze_norms:
            for norm in self._norms():
                norm.requires_grad_(False)
                norm.track_running_stats = False  # in eval mode, it still uses the stored ones

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, targets, *covariates = batch
        loss = self._loss(self(inputs, *covariates), targets)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._score(batch, batch_idx, "val")

    def test_step(self, batch: Any, batch_idx: int) -> None:
        logits, targets = self._score(batch, batch_idx, "test")
        if self._test_counts is None:
            metric = ObjectiveMetric("macro_f1", logits.shape[1], multilabel=self.multilabel)
            self._test_counts = metric.to(self.device)
        if len(targets):
            self._test_counts.update(logits, targets)

    def on_test_epoch_end(self) -> None:
        if self._test_counts is None:
            return
        scores = self._test_counts.scores()
        self._test_counts = None
        present = scores.support > 0
        values = {
            "test_mean_recall": float(scores.recall[present].mean()),
            "test_min_recall": float(scores.recall[present].min()),
            "test_mean_precision": float(scores.precision[present].nan_to_num().mean()),
            "test_macro_f1": scores.value,
        }
        self.log_dict(values, sync_dist=True)

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, _, *covariates = batch
        return self._decided(self(inputs, *covariates))

    def configure_optimizers(self) -> Any:
        kind: Any = torch.optim.Adam
        if self.optimizer == "sgd":
            kind = partial(torch.optim.SGD, momentum=self.momentum)
        optimizer = kind(self.parameters(), self.lr, weight_decay=self.weight_decay)
        # A bound method would put the whole module into the scheduler's state.
        rates = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda epoch: self._rate_factor(epoch)
        )
        return [optimizer], [rates]

    def _norms(self) -> list[Any]:
        kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
        return [module for module in self.modules() if isinstance(module, kinds)]

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        task = Task.of(self.multilabel)
        loss: Any = task.choose(one_class=F.cross_entropy, tags=_known_labels_loss)
        return loss(logits, targets)

    def _decided(self, logits: Tensor) -> Tensor:
        # `Task.predict` would read the logits back from the device to look for NaN.
        return Task.of(self.multilabel).decide(logits).long()

    def _rate_factor(self, epoch: int) -> float:
        if epoch < self.warmup_epochs:
            return (epoch + 1) / self.warmup_epochs
        return 0.1 ** sum(epoch >= milestone for milestone in self.milestones)

    def _score(self, batch: Any, batch_idx: int, split: str) -> tuple[Tensor, Tensor]:
        inputs, targets, *covariates = batch
        logits = self(inputs, *covariates)
        ranks = 1
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            ranks = self.trainer.world_size
            loaders = getattr(self.trainer, f"{split}_dataloaders")
            if _ends_in_padding(first_of(loaders), batch_idx):
                logits = logits[:-1]
                targets = targets[:-1]
        right = (self._decided(logits) == targets).sum()
        decisions = (targets >= 0).sum().clamp_min(1)
        scores = {
            f"{split}_loss": self._loss(logits, targets) if len(targets) else logits.sum(),
            f"{split}_accuracy": right / decisions,
        }
        # Lightning averages the ranks' batch sizes as whole numbers, so give it a multiple.
        self.log_dict(scores, prog_bar=True, sync_dist=True, batch_size=len(targets) * ranks)
        return logits, targets


def _known_labels_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the binary cross-entropy, summed over the labels so that the rates that suit classes still do."""
    known = (targets >= 0).to(logits)
    given = (targets == 1).to(logits)
    losses = F.binary_cross_entropy_with_logits(logits, given, known, reduction="none")
    return losses.sum(1).mean()


def _ends_in_padding(loader: Any, batch_idx: int) -> bool:
    """Return whether this batch ends with the duplicate sample that a DistributedSampler adds to even out the ranks."""
    sampler = distributed_sampler(loader)
    if sampler is None:
        return False
    rows_so_far = (batch_idx + 1) * (loader.batch_size or 1)
    return real_rows(sampler) < min(len(sampler), rows_so_far)
