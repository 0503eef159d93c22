"""Loading ``init_from``."""

from contextlib import suppress

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging

from lightning_fax._core.checks import UsageError
from lightning_fax._lightning import checkpoints
from lightning_fax._lightning.trainer import callbacks_of, datamodule_of
from lightning_fax._lightning.wrapper import unwrapped


def prepare(trainer: Trainer, path: str) -> None:
    """Let the image recipes take the checkpoint's classes before the model is built for them."""
    if take := getattr(unwrapped(datamodule_of(trainer)), "_take_classes_from", None):
        with suppress(UsageError):  # a resumed fit ignores the file, and `load` names the fault for a fresh one
            take(checkpoints.read(path, "init_from", files=trainer.strategy.checkpoint_io))


def load(trainer: Trainer, module: LightningModule, path: str) -> None:
    way_out = "load the weights into the model yourself, and leave `init_from` out"
    checkpoint = checkpoints.read(path, "init_from", files=trainer.strategy.checkpoint_io, if_trusted=way_out)
    checkpoints.load_weights(module, checkpoint, path, "init_from")
    data = unwrapped(datamodule_of(trainer))
    if follow := getattr(data, "_fine_tune_from", None):  # the image recipes keep their split
        follow(checkpoint)
    for callback in callbacks_of(trainer):
        if isinstance(callback, WeightAveraging):  # round 0 measures its copy of the model, so let it copy again
            callback.setup(trainer, module, "fit")
