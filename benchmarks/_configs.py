"""Building a shipped config for a benchmark, so that its figures are those of the file that users run."""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

from lightning_fax.cli import FaXCLI

CONFIGS = Path(__file__).parents[1] / "configs"


def configured(args: argparse.Namespace, config: str, changes: dict[str, Any]) -> FaXCLI:
    """Return the config's model, data and Trainer. The Trainer is quiet, and ``changes`` has flags to add."""
    settings = {
        "trainer.accelerator": args.accelerator,
        "trainer.devices": 1,
        "trainer.logger": False,
        "trainer.enable_progress_bar": False,
        "trainer.enable_model_summary": False,
        **changes,
    }
    flags = [
        f"--{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in settings.items()
    ]
    warnings.filterwarnings("ignore", "LightningCLI's args parameter")
    return FaXCLI(
        run=False,
        save_config_callback=None,
        args=["--config", str(CONFIGS / f"{config}.yaml"), *flags],
    )


def saving(folder: Path) -> dict[str, Any]:
    """Return the config of a callback that keeps the latest epoch as `latest.ckpt`, to go on from."""
    settings = {"dirpath": str(folder), "filename": "latest", "enable_version_counter": False}
    settings |= {"save_on_train_epoch_end": True}
    return {"class_path": "ModelCheckpoint", "init_args": settings}
