"""The ``lightning-fax`` command: Lightning's own subcommands, and ours."""

import importlib
import io
import os
import sys
import warnings

import lightning_fax.recipes  # noqa: F401  (lets configs give the recipes by their short names)
from lightning_fax._commands.errors import exit_on_mistake
from lightning_fax.cli import FaXCLI

_LIGHTNINGS = {
    "fit": "Train from a config, with FaX or SelMix where it has their sections.",
    "validate": "Run the module's validation step.",
    "test": "Run the module's test step.",
    "predict": "Run the module's predict step, for a prediction writer in the config.",
}
# Each is a module here, with `main(arguments)`.
_COMMANDS = {
    "audit": "Find what a checkpoint relies on, where it fails, and its data's wrong labels and copies.",
    "report": "Write an HTML page on a checkpoint: classes, groups, confusions and mistakes.",
    "compare": "Try every cheap remedy on a checkpoint, write that page, and save the best.",
    "classify": "Label a folder of images with a checkpoint, into a CSV table.",
    "export": "Write a checkpoint as ONNX or torch.export, with its class names.",
    "preview": "Draw what a FaX config shows the model as alpha grows.",
    "demo": "Find and remove a shortcut, and raise the worst class, on handwritten digits.",
}


def main() -> None:
    sys.path.insert(0, os.getcwd())  # for the user's own modules
    os.environ.setdefault(
        "JSONARGPARSE_DEPRECATION_WARNINGS", "off"
    )  # they are about Lightning's calls
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Lightning prints users' names too
    warnings.filterwarnings(
        "ignore", ".*LeafSpec", FutureWarning
    )  # torch's, about Lightning's calls
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command in _COMMANDS:
        with exit_on_mistake():
            importlib.import_module(f"lightning_fax._commands.{command}").main(sys.argv[2:])
    elif command in ("-h", "--help"):
        print(_overview())
    elif command not in _LIGHTNINGS and not command.startswith("-"):
        raise SystemExit(
            f"Error: Unknown command {command!r}. Choose one of: {', '.join(_LIGHTNINGS | _COMMANDS)}."
        )
    else:
        FaXCLI(parser_kwargs={"prog": "lightning-fax", "description": "Train with FaX or SelMix."})


def _overview() -> str:
    commands = {**_LIGHTNINGS, **_COMMANDS}
    rows = "".join(f"  {name:10}{summary}\n" for name, summary in commands.items())
    return f"usage: lightning-fax COMMAND [options]\n\n{rows}\n`lightning-fax COMMAND --help` lists its options."
