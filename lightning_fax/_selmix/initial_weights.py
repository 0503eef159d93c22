"""Loading ``init_from``, and refusing checkpoint callbacks that would write over that file."""

import glob
import os
import re
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint, WeightAveraging

from lightning_fax._data.wrapper import unwrapped
from lightning_fax._model import checkpoints
from lightning_fax._util import ranks
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import callbacks_of, datamodule_of

_ANY_VALUE = "\0"  # marks a metric in a file name, since no path can hold this character


def load_split(trainer: Trainer, path: str) -> None:
    """Give the checkpoint's classes and split to a DataModule that asks for them, before the model is set up."""
    data = unwrapped(datamodule_of(trainer))
    if not hasattr(data, "state_key_in"):
        return
    try:
        checkpoint = _read(trainer, path)
    except UsageError:  # a resumed fit ignores the file, and a fresh one fails in `load_weights`
        return
    key = data.state_key_in(checkpoint)
    if key is not None:
        data.load_state_dict(checkpoint[key])


def load_weights(trainer: Trainer, module: LightningModule, path: str) -> None:
    """Give the model the checkpoint's weights."""
    with ranks.failing_together(trainer):
        checkpoints.load_weights(module, _read(trainer, path), path, "init_from")
    for callback in callbacks_of(trainer):
        if isinstance(callback, WeightAveraging):
            # Round 0 measures its copy of the model, so it must copy the model again.
            callback.setup(trainer, module, "fit")


def check_best_path(best_path: str, init_from: str) -> None:
    if _is_same_file(best_path, init_from):
        raise UsageError("`best_path` would overwrite `init_from`. Give it another file name.")


def refuse_overwriting(trainer: Trainer, init_from: str) -> None:
    """Refuse a checkpoint callback that could replace or delete ``init_from``."""
    callbacks = callbacks_of(trainer)
    clashing = [
        callback
        for callback in callbacks
        if any(_is_same_file(path, init_from) for path in _files_at_risk(callback))
    ]
    with ranks.failing_together(trainer):
        if clashing:
            # They leave the Trainer, as they might write their file in answer to this very error.
            callbacks[:] = [callback for callback in callbacks if callback not in clashing]
            raise UsageError(
                f"{type(clashing[0]).__name__} could overwrite or delete `init_from`, "
                f"{init_from}. Use a new one with another `dirpath` or `filename`, or start from "
                "a copy of that file."
            )


def _is_same_file(one: str, other: str) -> bool:
    """Return whether two paths or URLs lead to one file, which need not exist yet."""
    files, one = url_to_fs(one)
    other_files, other = url_to_fs(other)
    if "file" not in files.protocol or "file" not in other_files.protocol:
        return (files.protocol, one) == (other_files.protocol, other)
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _read(trainer: Trainer, path: str) -> dict[str, Any]:
    return checkpoints.read(
        path,
        "init_from",
        files=trainer.strategy.checkpoint_io,
        if_trusted="load the weights into the model yourself, and leave `init_from` out",
    )


def _files_at_risk(saver: Callback) -> list[str]:
    """Return the files that a callback may replace or delete. A ModelCheckpoint has no folder before its ``setup``."""
    if isinstance(saver, OnExceptionCheckpoint):
        return [saver.ckpt_path]
    if not isinstance(saver, ModelCheckpoint) or saver.dirpath is None:
        return []
    # One that served an earlier fit replaces the files that it wrote then.
    paths = [saver.last_model_path]
    if saver.save_top_k > 0:
        paths += [saver.best_model_path, *saver.best_k_models]
    # Lightning does not publish this setting. While it is on, a name that is taken gets a number.
    if not getattr(saver, "_enable_version_counter", True):
        if saver.save_top_k:
            paths += _files_named(saver, saver.filename or "{epoch}-{step}")
        if saver.save_last:
            paths += _files_named(saver, saver.CHECKPOINT_NAME_LAST)
    return [path for path in paths if path]


def _files_named(saver: ModelCheckpoint, template: str) -> list[str]:
    """Return the files that the template would name for some values of its metrics."""
    name_part = rf"\1{saver.CHECKPOINT_EQUALS_CHAR}" if saver.auto_insert_metric_name else ""
    name = re.sub(r"\{([^:}]*)[^}]*\}", name_part + _ANY_VALUE, template)
    files, folder = url_to_fs(saver.dirpath)
    pattern = glob.escape(f"{folder}/{name}{saver.FILE_EXTENSION}").replace(_ANY_VALUE, "*")
    return [files.unstrip_protocol(path) for path in files.glob(pattern)]
