"""Loading ``init_from``, and keeping the run's checkpoints from replacing that file."""

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.utilities import rank_zero_warn

from lightning_fax._data.wrapper import unwrapped
from lightning_fax._model import checkpoints
from lightning_fax._model.changes import Changes
from lightning_fax._selmix.patching import wrap_method
from lightning_fax._util import ranks
from lightning_fax._util.checks import UsageError
from lightning_fax._util.packages import Callback, both
from lightning_fax._util.trainer import callbacks_of, datamodule_of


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
        if isinstance(callback, both(WeightAveraging)):
            # Round 0 measures its copy of the model, so it must copy the model again.
            callback.setup(trainer, module, "fit")


def check_best_path(best_path: str, init_from: str) -> None:
    if _is_same_file(best_path, init_from):
        raise UsageError("`best_path` would overwrite `init_from`. Give it another file name.")


class Protection(Callback):
    """Keeps the Trainer from writing over ``init_from`` or deleting it, until the fit is over.

    It adds itself as the last callback, so it still holds while the others answer an exception by saving.
    """

    def __init__(self, trainer: Trainer, path: str) -> None:
        self._path = path
        self._changes = Changes()
        # Every rank calls these two, so all stop together.
        wrap_method(
            trainer.strategy, "save_checkpoint", partial(self._save, trainer), self._changes
        )
        wrap_method(trainer.strategy, "remove_checkpoint", self._remove, self._changes)
        callbacks_of(trainer).append(self)
        self._changes.callback(callbacks_of(trainer).remove, self)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for saver in callbacks_of(trainer):
            if not isinstance(saver, both(ModelCheckpoint)) or saver.save_last != "link":
                continue
            last = saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST)
            if _is_same_file(last, self._path):
                # A link would replace the file without passing through the strategy.
                self._changes.set(saver, "save_last", True)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._changes.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._changes.close()

    def _save(
        self,
        trainer: Trainer,
        save: Callable[..., None],
        checkpoint: dict[str, Any],
        filepath: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not _is_same_file(str(filepath), self._path):
            save(checkpoint, filepath, *args, **kwargs)
            return
        message = (
            f"A checkpoint was not saved, as it would overwrite `init_from`, {self._path}. Use a "
            "new checkpoint callback with another `dirpath` or `filename`, or start from a copy "
            "of that file."
        )
        if not trainer.interrupted:
            raise UsageError(message)
        rank_zero_warn(message)  # a second error would hide the first

    def _remove(self, remove: Callable[[Any], None], filepath: Any) -> None:
        if not _is_same_file(str(filepath), self._path):
            remove(filepath)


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
    weights_only = _weights_only_of_fit(trainer)
    if weights_only is None and path.startswith("http"):
        weights_only = True  # Lightning's default would run the code in a download
    return checkpoints.read(
        path,
        "init_from",
        weights_only=weights_only,
        files=trainer.strategy.checkpoint_io,
        if_trusted=(
            "pass `weights_only=False` to `fit`, or load the weights into the model yourself and "
            "leave `init_from` out"
        ),
    )


def _weights_only_of_fit(trainer: Trainer) -> bool | None:
    """Return the ``weights_only`` that the running ``fit`` was given.

    The Trainer does not keep that argument or pass it to a hook, so it is read from the calls that led here.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if "weights_only" in frame.f_code.co_varnames and frame.f_locals.get("self") is trainer:
            return frame.f_locals.get("weights_only")
        frame = frame.f_back
    return None
