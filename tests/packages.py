"""The module and the data of ``support``, built on ``pytorch_lightning``."""

import pytorch_lightning

from tests import support


class OldNet(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        net = support.Net()
        self.lr, self.body, self.head = net.lr, net.body, net.head

    forward = support.Net.forward
    training_step = support.Net.training_step
    validation_step = support.Net.validation_step
    configure_optimizers = support.Net.configure_optimizers


class OldData(pytorch_lightning.LightningDataModule):
    def __init__(self, train=None, val=None):
        super().__init__()
        self.rows = support.Data(train, val)

    def train_dataloader(self):
        return self.rows.train_dataloader()

    def val_dataloader(self):
        return self.rows.val_dataloader()


QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def trainer_of(package, *callbacks, **options):
    return package.Trainer(callbacks=list(callbacks), **{**QUIET, **options})
