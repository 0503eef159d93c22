"""The current model's labels for the unlabeled pool."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_fax._lightning import ranks
from lightning_fax._lightning.transfer import transferred
from lightning_fax._scoring.logits import Caller, predictions
from lightning_fax._selmix.wrapper import SelMixDataModule


def pseudo_labels(
    trainer: Trainer, module: LightningModule, data: SelMixDataModule, caller: Caller, num_classes: int
) -> Tensor:
    """Label the pool, each rank its share. Call it during validation, when the model is in evaluation mode."""
    labels = torch.zeros(len(data._pool()), dtype=torch.long)
    mine = torch.arange(len(labels))[trainer.global_rank :: trainer.world_size]
    done = 0
    with ranks.failing_together(trainer):
        for batch in data._pool_batches(mine, "Pseudo-labelling" if trainer.progress_bar_callback else None):
            batch = transferred(batch, trainer, module, data)
            with trainer.precision_plugin.forward_context():
                found = predictions(caller.logits(module, batch, num_classes)).cpu()
            labels[mine[done : done + len(found)]] = found
            done += len(found)
    return ranks.summed(trainer, labels)
