"""Writing the best round's checkpoint, and making ``ckpt_path="best"`` mean that file."""

import itertools
import os
from contextlib import suppress
from typing import Any

import torch
from fsspec.core import url_to_fs
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_fax._selmix.rounds import rank_score
from lightning_fax._selmix.run_state import KeptWeights, RunState
from lightning_fax._util import ranks
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import check_replaceable
from lightning_fax._util.own_files import SELMIX_CHECKPOINT
from lightning_fax._util.packages import Callback, Checkpoint, both
from lightning_fax._util.trainer import callbacks_of, is_dev_run

_WAY_OUT = "Check the folder's permissions, or pass another `best_path`."


def arrange(trainer: Trainer, owner: Callback, run: RunState, path: str | None) -> None:
    """Add the callbacks that save the best round, and put the Trainer's callbacks in the order that SelMix needs.

    ``owner`` goes first, where it sees averaged weights before they are swapped out again. The order outlasts the fit,
    so that ``ckpt_path="best"`` and a later ``save_checkpoint`` give the best round.
    """
    callbacks = callbacks_of(trainer)
    others = [
        callback
        for callback in callbacks
        if callback is not owner and not isinstance(callback, BestCheckpoint | OverAveraging)
    ]
    callbacks[:] = [owner, *others, OverAveraging(run.weights)]
    is_saving = path is not None or bool(trainer.checkpoint_callbacks)
    if is_saving and not is_dev_run(trainer):
        # Lightning takes "best" from the first checkpoint callback.
        callbacks.insert(1, BestCheckpoint(run, path))


class BestCheckpoint(Checkpoint):
    """Saves the result whenever it changes.

    It stores no state. A resumed run writes the file anew, from the best weights that its checkpoint holds.
    """

    # With this, a logger uploads the file when it is told of it, beside the user's checkpoints.
    save_top_k = -1

    def __init__(self, run: RunState, path: str | None) -> None:
        self.best_model_path = ""
        self.dirpath: str | None = None
        self._run = run
        self._given_path = path
        self._saved: Any = None  # the round and the offsets that the file holds

    @property
    def best_model_score(self) -> Tensor | None:
        report = self._run.report
        if report is None:
            return None
        return torch.tensor(rank_score(report.best.value, report.best.violation))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        path = self._given_path
        with ranks.failing_together(trainer):
            if path is not None and trainer.is_global_zero:
                files, _ = url_to_fs(path)
                if files.isfile(path) and files.size(path):
                    with files.open(path, "rb") as file:
                        check_replaceable(file, path, SELMIX_CHECKPOINT)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        monitors = {getattr(other, "monitor", None) for other in trainer.checkpoint_callbacks}
        monitors -= {None, "selmix/score"}
        if monitors:
            names = " or ".join(sorted(map(repr, monitors)))
            rank_zero_warn(
                '`ckpt_path="best"` now means SelMix\'s best round, not the best by '
                f"{names}. Your own ModelCheckpoint still has its `best_model_path`."
            )
        self._save(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, pl_module)  # a fit with nothing left to train calls no other hook
        if trainer.is_global_zero and self.best_model_path:
            for logger in trainer.loggers:
                logger.after_save_checkpoint(self)  # type: ignore[arg-type]

    def _save(self, trainer: Trainer, module: LightningModule) -> None:
        report = self._run.report
        if report is None or (report.best_round, report.offsets) == self._saved:
            return
        known_path = self.best_model_path or self._given_path
        path = known_path
        version = None
        with ranks.failing_together(trainer):
            if trainer.is_global_zero:
                path = known_path or self._reserve_path(trainer)
                version = _file_version(path)
        path = str(trainer.strategy.broadcast(path))

        weights = self._run.weights
        was_restored = weights.restored
        weights.restore(module)
        try:
            trainer.save_checkpoint(path, weights_only=False)
        finally:
            if not was_restored:
                weights.resume(module)

        # Lightning passes over a PermissionError in silence.
        with ranks.failing_together(trainer):
            can_tell = trainer.is_global_zero and _writes_files(trainer)
            if can_tell and _file_version(path) == version:
                if not known_path:
                    files, _ = url_to_fs(path)
                    files.rm(path)  # the empty file that held the name
                raise UsageError(f"The best round could not be written to {path}. {_WAY_OUT}")
        self.best_model_path = path
        self._run.best_model_path = path
        self._saved = report.best_round, report.offsets

    def _reserve_path(self, trainer: Trainer) -> str:
        """Return a free file name. An existing file may be this run's ``init_from``, or belong to another run."""
        folders = [getattr(other, "dirpath", None) for other in trainer.checkpoint_callbacks]
        default = os.path.join(trainer.default_root_dir, "checkpoints")
        self.dirpath = str(next(filter(None, folders), default))
        files, _ = url_to_fs(self.dirpath)
        names = (f"selmix-best-v{version}.ckpt" for version in itertools.count(1))
        name = "selmix-best.ckpt"
        try:
            files.makedirs(self.dirpath, exist_ok=True)
            while True:
                path = os.path.join(self.dirpath, name)
                if not files.exists(path):
                    with suppress(FileExistsError):
                        # An empty file holds the name. Few remote stores could do that.
                        if _writes_files(trainer) and "file" in files.protocol:
                            files.open(path, "xb").close()
                        return path
                name = next(names)
        except OSError as error:
            raise UsageError(
                f"The best round cannot be written to {self.dirpath}: {error}. {_WAY_OUT}"
            ) from error


class OverAveraging(Callback):
    """Keeps the result in a checkpoint, where ``WeightAveraging`` would save its average. It must run last."""

    def __init__(self, weights: KeptWeights) -> None:
        self.weights = weights

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.weights.restored and "current_model_state" in checkpoint:
            checkpoint["state_dict"] = checkpoint["current_model_state"]


def _writes_files(trainer: Trainer) -> bool:
    """Return whether a checkpoint is on disk once it is saved. Another plugin may write later, or elsewhere."""
    return type(trainer.strategy.checkpoint_io) in both(TorchCheckpointIO)


def _file_version(path: str) -> Any:
    """Return a value that changes whenever the file is written."""
    files, _ = url_to_fs(path)
    return files.ukey(path) if files.exists(path) else None
