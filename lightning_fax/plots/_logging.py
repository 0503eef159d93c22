"""Sending the figures to the Trainer's loggers."""

import io
from collections.abc import Iterator
from typing import Any

import fsspec
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_warn
from matplotlib.figure import Figure
from PIL import Image

from lightning_fax._fax.callback import AlphaScheduler
from lightning_fax._selmix.callback import SelMixFineTune
from lightning_fax._util.checks import UsageError, count
from lightning_fax._util.own_files import kind_of
from lightning_fax._util.packages import Callback, both
from lightning_fax._util.trainer import callbacks_of, is_dev_run
from lightning_fax.plots import _classes, _curves, _style


class LogFigures(Callback):
    """A callback that sends the figures of a FaX or SelMix run to the Trainer's loggers.

    TensorBoard, MLflow and W&B get them as images. For any other logger, they are saved as PNG files in ``figures/``
    inside its folder.

    Args:
        every_n_epochs: Send the figures this often. They are always sent at the end of training.
        metric: For FaX, the logged metric to draw above alpha. A resumed run shows only the epochs since it resumed.

    Raises:
        ValueError: If ``every_n_epochs`` is not a positive whole number, or training starts without a logger.

    Examples:
        >>> callbacks = [SelMixFineTune("min_recall"), LogFigures(every_n_epochs=5)]  # for Trainer(callbacks=...)
    """

    def __init__(self, *, every_n_epochs: int | None = None, metric: str = "val_accuracy") -> None:
        self._every = None if every_n_epochs is None else count("every_n_epochs", every_n_epochs)
        self._metric = metric
        self._history: list[dict[str, Any]] = []
        self._sent_at: int | None = None  # the global step

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.loggers:
            raise UsageError(
                "LogFigures needs a logger. Give the Trainer one, or remove the callback."
            )
        self._history = []
        self._sent_at = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for callback in callbacks_of(trainer):
            if isinstance(callback, AlphaScheduler) and self._metric in trainer.callback_metrics:
                value = float(trainer.callback_metrics[self._metric])
                row = {"epoch": trainer.current_epoch, "fax/alpha": callback.alpha}
                self._history.append({**row, self._metric: value})
        if self._every and (trainer.current_epoch + 1) % self._every == 0:
            self._send(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._send(trainer)

    def _send(self, trainer: Trainer) -> None:
        if not trainer.is_global_zero or is_dev_run(trainer):
            return
        if self._sent_at == trainer.global_step:  # the last epoch has sent them already
            return
        self._sent_at = trainer.global_step
        for callback in callbacks_of(trainer):
            for name, figure in self._figures(callback):
                for logger in trainer.loggers:
                    _log(figure, name, logger, trainer)

    def _figures(self, callback: object) -> Iterator[tuple[str, Figure]]:
        if isinstance(callback, SelMixFineTune) and callback.report is not None:
            report = callback.report
            yield "selmix-recall", _classes.recall(report)
            if report.best.group_names:
                yield "selmix-cells", _classes.cells(report)
            yield "selmix-confusion", _classes.confusion(report)
            yield "selmix-pairs", _classes.pairs(callback)
            yield "selmix-rounds", _curves.rounds(report)
        elif isinstance(callback, AlphaScheduler) and self._history:
            yield "fax-alpha", _curves.alpha(self._history, self._metric)
        elif isinstance(callback, AlphaScheduler):
            rank_zero_warn(
                f"Nothing was logged as {self._metric!r}. Name your metric: "
                "`LogFigures(metric=...)`."
            )


def _log(figure: Figure, name: str, logger: Logger, trainer: Trainer) -> None:
    if isinstance(logger, both(TensorBoardLogger)):
        logger.experiment.add_figure(name, figure, trainer.global_step, close=False)
    elif isinstance(logger, both(MLFlowLogger)):
        logger.experiment.log_figure(logger.run_id, figure, f"{name}.png")
    elif isinstance(logger, both(WandbLogger)):
        image = Image.open(io.BytesIO(_style.png(figure)))
        logger.log_image(name, [image], step=trainer.global_step)
    else:
        # The logger's folder may be a URL, such as that of a bucket.
        files, folder = fsspec.url_to_fs(f"{logger.log_dir or trainer.default_root_dir}/figures")
        files.makedirs(folder, exist_ok=True)
        files.pipe_file(_free_path(files, f"{folder}/{name}"), _style.png(figure))


def _free_path(files: Any, stem: str) -> str:
    """Return STEM.png, or STEM-v1.png and so on where a file that we did not write has that name."""
    path = f"{stem}.png"
    version = 0
    while files.exists(path) and kind_of(io.BytesIO(files.cat_file(path)), path) is None:
        version += 1
        path = f"{stem}-v{version}.png"
    return path
