"""What the commands that take `fit`'s config share."""

import argparse
import logging
import os
import warnings
from collections.abc import Sequence
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from lightning_fax._model.changes import Changes
from lightning_fax._util.files import AnyPath
from lightning_fax.cli import FaXCLI

_OF_OTHER_COMMANDS = (
    "weights_only",
    "verbose",
    "return_predictions",
)  # a saved config.yaml has them


class ConfiguredCommand(FaXCLI):
    """Builds the model, the data and a Trainer for one device, from the same config and overrides as `fit`."""

    def __init__(
        self, name: str, description: str | None, example: str, arguments: Sequence[str]
    ) -> None:
        self._help = f"{description}\n\nexample:\n  {example}"
        self._own: list[argparse.Action] = []
        with warnings.catch_warnings(), Changes() as changes:
            changes.set(
                logging.getLogger("lightning.pytorch.utilities.rank_zero"), "disabled", True
            )  # its tips
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            texts = {"prog": f"lightning-fax {name}"}
            super().__init__(
                args=list(arguments), run=False, save_config_callback=None, parser_kwargs=texts
            )

    @property
    def files_read(self) -> list[AnyPath]:
        """The configs, and whatever the model's and the data's settings may name, such as a label table."""
        named = [*self.settings_of("model").values(), *self.settings_of("data").values()]
        return [
            *self._config_files,
            *(value for value in named if isinstance(value, str | os.PathLike)),
        ]

    def settings_of(self, section: str) -> dict[str, Any]:
        return {key: value for key, value in self.config.items() if key.startswith(f"{section}.")}

    def add_own_arguments(self) -> None:
        """Subclasses call ``add_own`` here."""

    def add_own(self, name: str, **options: Any) -> None:
        self._own.append(self.parser.add_argument(name, **options))

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.add_own_arguments()
        for name in _OF_OTHER_COMMANDS:
            parser.add_argument(f"--{name}", type=bool | None)
        parser.format_help = self._format_help  # type: ignore[method-assign, assignment]

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        quiet = {
            "logger": False,
            "enable_checkpointing": False,
            "callbacks": None,
            "profiler": None,
        }
        trainer = super().instantiate_trainer(**quiet, strategy="auto", num_nodes=1)
        if trainer.num_devices == 1:
            return trainer
        first = 1 if trainer.strategy.root_device.type == "cpu" else trainer.device_ids[:1]
        return self.trainer_class(
            **{
                **self.config_init["trainer"],
                **quiet,
                "strategy": "auto",
                "devices": first,
                "num_nodes": 1,
            }
        )

    def _format_help(self) -> str:
        """Lightning's own would bury these options under some hundred of the Trainer's."""
        brief = argparse.ArgumentParser(
            self.parser.prog,
            "%(prog)s --config FILE [options] [overrides]",
            self._help,
            "Overrides, such as `--data.batch_size 64`, are those of `lightning-fax fit --help`.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        brief.add_argument(
            "-c", "--config", metavar="FILE", help="The config that the model was trained with."
        )
        for action in self._own:
            brief.add_argument(action.option_strings[0], metavar=action.metavar, help=action.help)
        return brief.format_help()
