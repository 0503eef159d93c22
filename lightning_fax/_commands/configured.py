"""What the commands that take `fit`'s config share."""

import warnings
from collections.abc import Sequence

from lightning_fax.cli import FaXCLI


class ConfiguredCommand(FaXCLI):
    """Builds the model, the data and the Trainer from the same config and overrides as `fit`, and runs nothing."""

    def __init__(self, name: str, description: str | None, example: str, arguments: Sequence[str]) -> None:
        texts = {"prog": f"lightning-fax {name}", "description": f"{description} For example: {example}"}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")  # DDP starts `sys.argv` again as it is
            super().__init__(args=list(arguments), run=False, save_config_callback=None, parser_kwargs=texts)
