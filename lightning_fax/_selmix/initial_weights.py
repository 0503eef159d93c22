"""Loading ``init_from``, and keeping the run's checkpoint callbacks from writing over that file."""

import itertools
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint, WeightAveraging
from lightning.pytorch.utilities import rank_zero_warn

from lightning_fax._data.wrapper import unwrapped
from lightning_fax._model import checkpoints
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import callbacks_of, datamodule_of


def prepare(trainer: Trainer, path: str) -> None:
    """Let the image recipes take the checkpoint's classes before the model is built for them."""
    if take := getattr(unwrapped(datamodule_of(trainer)), "_take_classes_from", None):
        with suppress(
            UsageError
        ):  # a resumed fit ignores the file, and `load` names the fault for a fresh one
            take(checkpoints.read(path, "init_from", files=trainer.strategy.checkpoint_io))


def load(trainer: Trainer, module: LightningModule, path: str) -> None:
    way_out = "load the weights into the model yourself, and leave `init_from` out"
    checkpoint = checkpoints.read(
        path, "init_from", files=trainer.strategy.checkpoint_io, if_trusted=way_out
    )
    checkpoints.load_weights(module, checkpoint, path, "init_from")
    data = unwrapped(datamodule_of(trainer))
    if follow := getattr(data, "_fine_tune_from", None):  # the image recipes keep their split
        follow(checkpoint)
    for callback in callbacks_of(trainer):
        if isinstance(
            callback, WeightAveraging
        ):  # round 0 measures its copy of the model, so let it copy again
            callback.setup(trainer, module, "fit")


def protect(trainer: Trainer, init_from: str) -> None:
    """Make checkpoint callbacks write under another name. This outlasts the fit, as they write after an error too."""
    version = trainer.strategy.broadcast(_free_version(init_from))
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint):
            vars(saver)["format_checkpoint_name"] = _CheckpointRenamer(saver, init_from, version)
        elif isinstance(saver, OnExceptionCheckpoint) and is_same_file(saver.ckpt_path, init_from):
            saver.filename += f"-v{version}"  # it also deletes its file after a fit that ends well
            _warn(init_from, saver.ckpt_path)


def is_same_file(one: str, other: str) -> bool:
    (files, one), (other_files, other) = url_to_fs(one), url_to_fs(other)
    if "file" not in files.protocol or "file" not in other_files.protocol:
        return (files.protocol, one) == (other_files.protocol, other)
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


@dataclass
class _CheckpointRenamer:
    """Adds a version to a checkpoint's name if it is ``init_from``. A name may hold metrics, so it is known late."""

    saver: ModelCheckpoint
    init_from: str
    version: int
    warned: bool = False

    def __call__(
        self, metrics: Any, filename: str | None = None, ver: int | None = None, **options: Any
    ) -> str:
        name = type(self.saver).format_checkpoint_name
        path = name(self.saver, metrics, filename, ver, **options)
        if ver is None and is_same_file(
            path, self.init_from
        ):  # with `ver`, Lightning is looking for a free name
            path = name(self.saver, metrics, filename, self.version, **options)
            if not self.warned:
                _warn(self.init_from, path)
            self.warned = True
        return path


def _free_version(path: str) -> int:
    """Return a version number that is free both beside a link, such as last.ckpt, and beside its target."""
    files, path = url_to_fs(path)
    names = [os.path.splitext(name) for name in (path, os.path.realpath(path))]
    return next(
        n
        for n in itertools.count(1)
        if not any(files.exists(f"{stem}-v{n}{end}") for stem, end in names)
    )


def _warn(init_from: str, path: str) -> None:
    rank_zero_warn(
        f"A checkpoint callback would overwrite `init_from`, {init_from}, so it writes {path} instead."
    )
