"""FixMatch (Sohn et al., 2020), from which semi-supervised SelMix starts."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_fax._util.checks import UsageError, fraction
from lightning_fax._util.trainer import datamodule_of
from lightning_fax.recipes._classifier import Classifier


class FixMatch(Classifier):
    """A LightningModule that learns from labelled and unlabeled images together, by FixMatch (Sohn et al., 2020).

    Each unlabeled image comes in a weakly and a strongly augmented view. Where the network is confident about the weak
    view, that prediction becomes the target for the strong one. A training batch is
    ``{"labelled": (images, labels), "unlabeled": (weak_views, strong_views)}``, which ``LongTailedCIFAR`` gives when
    its ``unlabeled_ratio`` is set.

    Add Lightning's ``EMAWeightAveraging`` callback to average the weights, as the paper does. To fine-tune the result,
    load the checkpoint into a ``Classifier`` with the same network.

    Args:
        network: A module that maps images to logits.
        threshold: The probability from which a weak view's prediction is used as a target.
        logit_adjusted: Add the log of each class's frequency to the logits in the labelled loss, which corrects for
            class imbalance (Menon et al., 2021). The frequencies come from the DataModule's ``train_counts``.
        lr: The learning rate of SGD with Nesterov momentum. It is multiplied by cos(7 pi t / 16), where t runs from 0
            to 1 over the fit.
        weight_decay: The L2 penalty on all parameters but those of BatchNorm layers.

    Raises:
        ValueError: If ``threshold`` is not from 0 to 1. During a fit, if the batches have no unlabeled part, or
            ``logit_adjusted`` is set and the DataModule has no ``train_counts``.

    Examples:
        >>> from lightning_fax.recipes import SmallConvNet
        >>> model = FixMatch(SmallConvNet(), logit_adjusted=True)
        >>> model(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """

    _spares_norms = True

    def __init__(
        self,
        network: nn.Module,
        *,
        threshold: float = 0.95,
        logit_adjusted: bool = False,
        lr: float = 0.03,
        weight_decay: float = 5e-4,
    ) -> None:
        super().__init__(network, lr=lr, weight_decay=weight_decay)
        self.threshold = fraction("threshold", threshold)
        self.logit_adjusted = logit_adjusted
        self.log_prior: Tensor | float = 0.0

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A run whose optimiser has one group decays all its parameters, and resumes in that way.
        for state in checkpoint.get("optimizer_states", []):
            self._spares_norms = len(state["param_groups"]) > 1

    def on_fit_start(self) -> None:
        if self.logit_adjusted:
            counts = getattr(datamodule_of(self.trainer), "train_counts", None)
            if counts is None:
                raise UsageError(
                    "`logit_adjusted` needs a DataModule with `train_counts`, one for each class."
                )
            self.log_prior = (torch.as_tensor(counts, device=self.device) / sum(counts)).log()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if not isinstance(batch, dict):
            raise UsageError(
                "FixMatch needs labelled and unlabeled batches: set the DataModule's "
                "`unlabeled_ratio`."
            )
        images, labels = batch["labelled"]
        weak, strong = batch["unlabeled"]
        # One call, so that BatchNorm sees all three.
        logits = self(torch.cat([images, weak, strong]))
        labelled, on_weak, on_strong = logits.split([len(images), len(weak), len(strong)])
        confidence, guesses = on_weak.detach().softmax(1).max(1)
        losses = F.cross_entropy(on_strong, guesses, reduction="none")
        consistency = (losses * (confidence >= self.threshold)).mean()
        loss = F.cross_entropy(labelled + self.log_prior, labels) + consistency
        self.log("train_loss", loss, prog_bar=True, batch_size=len(labels))
        return loss

    def configure_optimizers(self) -> Any:
        spared = list(nn.ModuleList(self._norms()).parameters()) if self._spares_norms else []
        is_spared = set(spared)
        decayed = [parameter for parameter in self.parameters() if parameter not in is_spared]
        groups: list[dict[str, Any]] = [{"params": decayed}]
        if spared:
            groups.append({"params": spared, "weight_decay": 0.0})
        optimizer = torch.optim.SGD(
            groups, self.lr, self.momentum, weight_decay=self.weight_decay, nesterov=True
        )
        total = self.trainer.estimated_stepping_batches
        decay = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: math.cos(7 * math.pi * step / (16 * total))
        )
        return [optimizer], [{"scheduler": decay, "interval": "step"}]
