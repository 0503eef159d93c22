"""The ``lightning-fax`` command: Lightning's own subcommands, and ours."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

import lightning_fax.recipes  # noqa: F401  (lets configs give the recipes by their short names)
from lightning_fax._commands.errors import BriefParser, exit_on_mistake
from lightning_fax._commands.usage import Command, Option
from lightning_fax.cli import FaXCLI

_TRAINER_COMMANDS = {
    "fit": "Train from a config, with FaX or SelMix where it has their sections.",
    "validate": "Run the module's validation step.",
    "test": "Run the module's test step.",
    "predict": "Run the module's predict step, for a prediction writer in the config.",
}
# Each is a module in this folder, which is imported only when its command is run.
_OWN_COMMANDS = {
    "audit": "Find what a checkpoint relies on, where it fails, and wrong labels and copies.",
    "report": "Write an HTML page on a checkpoint: classes, groups, confusions and mistakes.",
    "compare": "Try every cheap remedy on a checkpoint, write that page, and save the best.",
    "classify": "Label a folder of images with a checkpoint, into a CSV table.",
    "export": "Write a checkpoint as ONNX or torch.export, with its class names.",
    "preview": "Draw what a FaX config shows the model as alpha grows.",
    "demo": "Find and remove a shortcut, and raise the worst class, on handwritten digits.",
    "upgrade": "Convert a result that an earlier release pickled.",
}
_UPGRADE = Command(
    "upgrade",
    "Convert a result that an earlier release pickled, and keep the original.\n\n"
    "Opening a pickle can run code, so upgrade only files that you trust.",
    "lightning-fax upgrade comparison.pkl",
    [Option("file", help="A file from `pickle.dump` or `torch.save`.")],
)


def main() -> None:
    """Run the subcommand that ``sys.argv`` names."""
    _prepare_process()
    name, *arguments = sys.argv[1:] or ["--help"]
    # Lightning also takes options before its subcommands, as in `--config run.yaml fit`.
    is_trainer_option = name.startswith("-") and name not in ("-h", "--help")
    if name in _OWN_COMMANDS:
        with exit_on_mistake():
            _run(name, arguments)
    elif name in _TRAINER_COMMANDS or is_trainer_option:
        FaXCLI(parser_kwargs={"prog": "lightning-fax", "description": "Train with FaX or SelMix."})
    else:
        # This prints the help, or refuses the name and lists the right ones.
        _overview().parse_args([name])


def _run(name: str, arguments: Sequence[str]) -> None:
    module = importlib.import_module(f"lightning_fax._commands.{name}")
    if name == "upgrade":
        module.upgrade(_UPGRADE.parse(arguments).file)
    else:
        module.main(arguments)


def _prepare_process() -> None:
    sys.path.insert(0, os.getcwd())  # for the user's own modules
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Lightning prints users' names too, which the console's encoding may lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"

    # jsonargparse and torch warn of calls that Lightning makes, which the user cannot change.
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")
    warnings.filterwarnings(
        "ignore", category=FutureWarning, module="lightning.pytorch.utilities._pytree"
    )


def _overview() -> BriefParser:
    """Return a parser that knows the subcommands by name alone, since each builds its own parser when it runs."""
    parser = BriefParser(
        prog="lightning-fax",
        usage="%(prog)s COMMAND [options]",
        description="`lightning-fax COMMAND --help` lists a command's options.",
    )
    subcommands = parser.add_subcommands(dest="command")
    for name, summary in (_TRAINER_COMMANDS | _OWN_COMMANDS).items():
        subcommands.add_subcommand(name, BriefParser(), help=summary)
    return parser
