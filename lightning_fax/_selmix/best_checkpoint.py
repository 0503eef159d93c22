"""Makes ``ckpt_path="best"`` mean the best round."""

import itertools
import os
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, tensor

from lightning_fax._lightning.trainer import callbacks_of, is_dev_run
from lightning_fax._selmix.best import BestWeights
from lightning_fax._selmix.rounds import Rounds, rank_score


class BestCheckpoint(Checkpoint):
    """Lightning reads "best" from the Trainer's first checkpoint callback, so this one goes before the user's.

    It stores no state. A resumed run writes the file anew, from the best weights that its checkpoint holds.
    """

    def __init__(self, rounds: Rounds, weights: BestWeights, path: str | None) -> None:
        self.rounds, self.weights, self._path = rounds, weights, path
        self.best_model_path = ""
        self.dirpath: str | None = None
        self._saved_round: int | None = None

    @property
    def best_model_score(self) -> Tensor | None:
        return None if self.rounds.report is None else tensor(rank_score(self.rounds.report.best))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        monitors = {getattr(other, "monitor", None) for other in trainer.checkpoint_callbacks} - {None, "selmix/score"}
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

    def _save(self, trainer: Trainer, module: LightningModule) -> None:
        report = self.rounds.report
        if report is None or report.best_round == self._saved_round:
            return
        path = self.best_model_path or self._path or trainer.strategy.broadcast(self._free_path(trainer))
        with self.weights.shown(module):
            trainer.save_checkpoint(path, weights_only=False)
        self.best_model_path, self._saved_round = path, report.best_round

    def _free_path(self, trainer: Trainer) -> str:
        """Never write over another run's file, which may be this run's ``init_from``."""
        folders = (getattr(other, "dirpath", None) for other in trainer.checkpoint_callbacks)
        self.dirpath = str(next(filter(None, folders), os.path.join(trainer.default_root_dir, "checkpoints")))
        files, _ = url_to_fs(self.dirpath)
        names = (f"selmix-best{f'-v{version}' if version else ''}.ckpt" for version in itertools.count())
        return next(path for name in names if not files.exists(path := os.path.join(self.dirpath, name)))


class OverAveraging(Callback):
    """Goes last. ``WeightAveraging`` saves its latest average as the weights, even while the model shows the best."""

    def __init__(self, weights: BestWeights) -> None:
        self.weights = weights

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.weights.showing and "current_model_state" in checkpoint:
            checkpoint["state_dict"] = checkpoint["current_model_state"]


def arrange(
    trainer: Any, owner: Callback, rounds: Rounds, weights: BestWeights, path: str | None
) -> BestCheckpoint | None:
    """Put ``owner`` first among the callbacks, where it sees averaged weights before they are swapped out again."""
    others = [
        cb for cb in callbacks_of(trainer) if cb is not owner and not isinstance(cb, BestCheckpoint | OverAveraging)
    ]
    saving = path is not None or any(isinstance(callback, Checkpoint) for callback in others)
    best = BestCheckpoint(rounds, weights, path) if saving and not is_dev_run(trainer) else None
    trainer.callbacks = [owner, *([best] if best else []), *others, OverAveraging(weights)]
    return best
