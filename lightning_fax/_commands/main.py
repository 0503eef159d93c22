"""The ``lightning-fax`` command."""

import os
import sys

from lightning.pytorch.cli import LightningArgumentParser

import lightning_fax.recipes  # noqa: F401  (lets configs give the recipes by their short names)
from lightning_fax._commands import demo
from lightning_fax._commands.mistakes import exit_on_mistake
from lightning_fax._core.checks import UsageError
from lightning_fax.cli import FaXCLI

_NAME = "lightning-fax"
_EPILOG = (
    "Two more commands: `demo` shows both methods on handwritten digits, and `preview --config FILE` draws what "
    "the model will be shown as alpha grows."
)


def main() -> None:
    sys.path.insert(0, os.getcwd())  # for the user's own modules
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command == "demo":
        demo.main(sys.argv[2:])
    elif command == "preview":
        del sys.argv[1]
        _preview()
    else:
        FaXCLI(parser_kwargs={"prog": _NAME, "description": "Train with FaX or SelMix.", "epilog": _EPILOG})


class _PreviewCLI(FaXCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--out", default="fax-preview.png", help="Where to save the figure.")
        parser.add_argument("--ckpt_path", type=str | None, help="Ignored, so that a config for `fit` works here.")


def _preview() -> None:
    cli = _PreviewCLI(run=False, save_config_callback=None, parser_kwargs={"prog": f"{_NAME} preview"})
    with exit_on_mistake():
        try:
            from lightning_fax import plots
        except ImportError as error:
            raise UsageError(str(error)) from error
        plots.samples(cli.datamodule, model=cli.model).savefig(cli.config["out"], dpi=150)
    print(f"Saved {cli.config['out']}")
