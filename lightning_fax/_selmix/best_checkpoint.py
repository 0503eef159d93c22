"""Makes ``ckpt_path="best"`` mean the best round."""

import itertools
import os
from contextlib import suppress
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, tensor

from lightning_fax._selmix.best_weights import BestWeights
from lightning_fax._selmix.rounds import rank_score
from lightning_fax._selmix.run_state import RunState
from lightning_fax._util import ranks
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import callbacks_of, is_dev_run

_WAY_OUT = "Check the folder's permissions, or pass another `best_path`."


class BestCheckpoint(Checkpoint):
    """Lightning reads "best" from the Trainer's first checkpoint callback, so this one goes before the user's.

    It stores no state. A resumed run writes the file anew, from the best weights that its checkpoint holds.
    """

    save_top_k = (
        -1
    )  # a logger then uploads the file when told of it, beside the user's own checkpoints

    def __init__(self, run: RunState, path: str | None) -> None:
        self._run, self._path = run, path
        self.best_model_path = ""
        self.dirpath: str | None = None
        self._saved: Any = None

    @property
    def best_model_score(self) -> Tensor | None:
        report = self._run.report
        return (
            None
            if report is None
            else tensor(rank_score(report.best.value, report.best.violation))
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        monitors = {getattr(other, "monitor", None) for other in trainer.checkpoint_callbacks} - {
            None,
            "selmix/score",
        }
        if monitors:
            rank_zero_warn(
                f'`ckpt_path="best"` now means SelMix\'s best round, not the best by {sorted(map(str, monitors))}. '
                "Your own ModelCheckpoint still has its `best_model_path`."
            )
        self._save(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, pl_module)  # a fit with nothing left to train calls no other hook
        for logger in trainer.loggers if trainer.is_global_zero and self.best_model_path else ():
            logger.after_save_checkpoint(self)  # type: ignore[arg-type]

    def _save(self, trainer: Trainer, module: LightningModule) -> None:
        report = self._run.report
        if report is None or (report.best_round, report.offsets) == self._saved:
            return
        path, before = self.best_model_path or self._path, None
        with ranks.failing_together(trainer):
            if trainer.is_global_zero:
                path = path or self._reserve_path(trainer)
                before = _file_version(path)
        path = str(trainer.strategy.broadcast(path))
        with self._run.weights.shown(module):
            trainer.save_checkpoint(path, weights_only=False)
        with ranks.failing_together(trainer):  # Lightning passes over a PermissionError in silence
            if trainer.is_global_zero and _writes_files(trainer) and _file_version(path) == before:
                if not (self.best_model_path or self._path):
                    url_to_fs(path)[0].rm(path)  # the empty file that held the name
                raise UsageError(f"The best round could not be written to {path}. {_WAY_OUT}")
        self.best_model_path, self._saved = path, (report.best_round, report.offsets)

    def _reserve_path(self, trainer: Trainer) -> str:
        """Return a free file name. An existing file may be this run's ``init_from``, or belong to another run."""
        folders = (getattr(other, "dirpath", None) for other in trainer.checkpoint_callbacks)
        self.dirpath = str(
            next(filter(None, folders), os.path.join(trainer.default_root_dir, "checkpoints"))
        )
        files, _ = url_to_fs(self.dirpath)
        names = (
            f"selmix-best{f'-v{version}' if version else ''}.ckpt" for version in itertools.count()
        )
        try:
            files.makedirs(self.dirpath, exist_ok=True)
            while True:
                if not files.exists(path := os.path.join(self.dirpath, next(names))):
                    with suppress(FileExistsError):
                        if (
                            _writes_files(trainer) and "file" in files.protocol
                        ):  # few remote stores can lock a name
                            files.open(path, "xb").close()
                        return path
        except OSError as error:
            raise UsageError(
                f"The best round cannot be written to {self.dirpath}: {error}. {_WAY_OUT}"
            ) from error


def _writes_files(trainer: Trainer) -> bool:
    """Return whether a checkpoint is on disk once it is saved. Another plugin may write later, or elsewhere."""
    return type(trainer.strategy.checkpoint_io) is TorchCheckpointIO


def _file_version(path: str) -> Any:
    files, _ = url_to_fs(path)
    return files.ukey(path) if files.exists(path) else None


class OverAveraging(Callback):
    """Keeps the best weights in a checkpoint, where ``WeightAveraging`` would save its average. It must run last."""

    def __init__(self, weights: BestWeights) -> None:
        self.weights = weights

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.weights.showing and "current_model_state" in checkpoint:
            checkpoint["state_dict"] = checkpoint["current_model_state"]


def arrange(
    trainer: Any, owner: Callback, run: RunState, path: str | None
) -> BestCheckpoint | None:
    """Put ``owner`` first among the callbacks, where it sees averaged weights before they are swapped out again.

    This outlasts the fit, so that `ckpt_path="best"` and a later `save_checkpoint` give the best round.
    """
    others = [
        cb
        for cb in callbacks_of(trainer)
        if cb is not owner and not isinstance(cb, BestCheckpoint | OverAveraging)
    ]
    saving = path is not None or any(isinstance(callback, Checkpoint) for callback in others)
    best = BestCheckpoint(run, path) if saving and not is_dev_run(trainer) else None
    trainer.callbacks = [owner, *([best] if best else []), *others, OverAveraging(run.weights)]
    return best
