import sys
import warnings
from pathlib import Path
from unittest import mock

import yaml

from lightning_fax._commands import main


def run(*arguments):
    """Run `lightning-fax` in this process, and return its exit status or its message."""
    argv = ["lightning-fax", *map(str, arguments)]
    with (
        mock.patch.multiple(sys, argv=argv, path=list(sys.path)),
        mock.patch.object(warnings, "formatwarning"),
    ):
        try:
            main.main()
        except SystemExit as stop:
            return stop.code
    return 0


def write_config(model="tests.support.Net", data="tests.commands.test_cli.Blobs", **sections):
    trainer = {
        "accelerator": "cpu",
        "enable_progress_bar": False,
        "max_epochs": 1,
        **sections.pop("trainer", {}),
    }
    config = {"seed_everything": 0, "model": model, "data": data, "trainer": trainer, **sections}
    Path("run.yaml").write_text(
        yaml.safe_dump({key: value for key, value in config.items() if value is not None})
    )
