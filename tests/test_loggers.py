"""Figures with real loggers, which write to local files only."""

from pathlib import Path

import fsspec
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from PIL import Image

from lightning_fax import AlphaScheduler, FaXDataModule, plots
from tests.support import Data, Net, trainer, tune


def fit(logger):
    figures = plots.LogFigures(metric="val_loss")
    trainer(AlphaScheduler(), figures, logger=logger, max_epochs=2).fit(
        Net(), FaXDataModule(Data(), focus=abs)
    )


def assert_drawn(file):
    darkest, lightest = Image.open(file).convert("L").getextrema()
    assert darkest < 50 < 250 < lightest


def test_an_offline_wandb_run(tmp_path, monkeypatch):
    folders = dict.fromkeys(
        ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR"), tmp_path
    )
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONSOLE": "off",
        **folders,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    import wandb

    try:
        fit(WandbLogger(offline=True, save_dir=tmp_path))
    finally:
        wandb.finish()
        wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-run-*/files/media/images/fax-alpha*.png")
    assert_drawn(file)


@pytest.fixture
def mlflow_files(tmp_path, monkeypatch):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    return (tmp_path / "mlruns").as_uri()


def test_a_local_mlflow_run(tmp_path, mlflow_files):
    fit(logger := MLFlowLogger(tracking_uri=mlflow_files))
    assert [artifact.path for artifact in logger.experiment.list_artifacts(logger.run_id)] == [
        "fax-alpha.png"
    ]
    assert_drawn(next(tmp_path.rglob("fax-alpha.png")))


def test_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    fit(logger := TensorBoardLogger("."))
    assert [
        image.step for image in EventAccumulator(logger.log_dir).Reload().Images("fax-alpha")
    ] == [20]


@pytest.mark.parametrize("folder", ["runs", "runs [1]"])
def test_a_remote_folder(tmp_path, folder):
    fit(logger := CSVLogger(f"memory://{tmp_path.name}/{folder}"))
    with fsspec.filesystem("memory").open(f"{logger.log_dir}/figures/fax-alpha.png") as file:
        assert_drawn(file)
    assert not list(Path().iterdir())


def test_mlflow_uploads_the_best_round_beside_the_users_checkpoint(tmp_path, mlflow_files):
    logger = MLFlowLogger(tracking_uri=mlflow_files, log_model=True)
    selmix = tune(
        Net(),
        None,
        ModelCheckpoint("out", "own"),
        options={"logger": logger, "enable_checkpointing": True},
    )
    uploaded = {path.name: path.read_bytes() for path in (tmp_path / "mlruns").rglob("*.ckpt")}
    assert uploaded.keys() == {"own.ckpt", "selmix-best.ckpt"}
    assert uploaded["selmix-best.ckpt"] == Path(selmix.best_model_path).read_bytes()
