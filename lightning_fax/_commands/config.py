"""Reading the config and the overrides of `fit` for another command."""

import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser

from lightning_fax._commands.saved_config import is_recipe, is_saved_by_a_run
from lightning_fax._commands.usage import Command, Option
from lightning_fax._model import checkpoints
from lightning_fax._model.changes import Changes
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import AnyPath
from lightning_fax.cli import FaXCLI

CKPT_PATH = Option(
    "--ckpt_path",
    type=str | None,
    metavar="FILE",
    help="The trained checkpoint. It is not changed.",
)
_QUIET_TRAINER = {
    "logger": False,
    "enable_checkpointing": False,
    "callbacks": None,
    "profiler": None,
    "strategy": "auto",
    "num_nodes": 1,
}
_HYPERPARAMETERS = {"model": "hyper_parameters", "data": "datamodule_hyper_parameters"}
_LINKS = (
    "If your own command line sets it with `link_arguments`, no config holds it. Give its value "
    "as `--model.NAME VALUE` or `--data.NAME VALUE`."
)


class Config(FaXCLI):
    """Builds the model, the data and a quiet Trainer on one device. ``config[name]`` gives an option's value.

    Attributes:
        checkpoint: What the file of `--ckpt_path` holds, if the command has that option.
        is_seeded: Whether the config gives a seed.
    """

    def __init__(self, command: Command, arguments: Sequence[str]) -> None:
        if "-h" in arguments or "--help" in arguments:
            command.exit_with_help()
        self._options = command.options
        with Changes() as changes:
            # Lightning would print tips on training, and warn that `args` replaces `sys.argv`.
            tips = logging.getLogger("lightning.pytorch.utilities.rank_zero")
            changes.set(tips, "disabled", True)
            changes.set(sys, "argv", sys.argv[:1])
            super().__init__(
                args=list(arguments),
                run=False,
                save_config_callback=None,
                parser_kwargs={"prog": command.prog},
            )

    def __getitem__(self, name: str) -> Any:
        return self.config_init[name]

    @property
    def files(self) -> Sequence[AnyPath]:
        """The config files that were read."""
        return self._config_files

    @property
    def inputs(self) -> list[AnyPath | None]:
        """The files that no result may replace: the checkpoints, the configs, and any that the settings name."""
        return [
            self["ckpt_path"],
            self.selmix_setting("init_from"),
            *self.files,
            *self.possible_paths("model").values(),
            *self.possible_paths("data").values(),
        ]

    def possible_paths(self, section: str) -> dict[str, str]:
        """Return the settings of a section that may name a file or a folder, by their full keys."""
        return {
            key: os.fspath(value)
            for key, value in self.config.items()
            if key.startswith(f"{section}.") and isinstance(value, str | os.PathLike)
        }

    def selmix_setting(self, name: str) -> Any:
        """Return a setting of the `selmix` section, or None if there is no such section."""
        return getattr(self["selmix"], name, None)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for option in self._options:
            parser.add_argument(*option.flags, **option.settings)
        # The config.yaml that a run has saved also holds the options of Lightning's subcommand.
        for name in ("weights_only", "verbose", "return_predictions"):
            parser.add_argument(f"--{name}", type=bool | None)
        if CKPT_PATH not in self._options:
            parser.add_argument("--ckpt_path", type=str | None)

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        with Changes() as changes:
            # The checkpoint may hold a required setting, so the config is checked last.
            changes.set(parser, "validate", lambda *_, **__: None)
            super().parse_arguments(parser, args)
            if CKPT_PATH in self._options and self.config["ckpt_path"] is not None:
                self._follow_checkpoint(parser, args)
        try:
            parser.validate(self.config)
        except (KeyError, TypeError) as error:
            lacks_argument = re.search(r'"(model|data)".*required', str(error), re.DOTALL)
            parser.error(f"{error}\n{_LINKS}" if lacks_argument else str(error), error)

        # After this, Lightning replaces `true` by a seed of its own.
        self.is_seeded = not isinstance(self.config["seed_everything"], bool)
        if CKPT_PATH in self._options and self.config["ckpt_path"] is None:
            raise UsageError("Name the trained checkpoint, with `--ckpt_path FILE`.")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        trainer = super().instantiate_trainer(**_QUIET_TRAINER)
        if trainer.num_devices == 1:
            return trainer
        on_cpu = trainer.strategy.root_device.type == "cpu"
        first_device = 1 if on_cpu else trainer.device_ids[:1]
        return Trainer(**{**self["trainer"], **_QUIET_TRAINER, "devices": first_device})

    def _follow_checkpoint(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Read the checkpoint, and take the model's hyperparameters and any linked arguments from it."""
        self.checkpoint = checkpoints.read(
            self.config["ckpt_path"],
            "--ckpt_path",
            weights_only=self.config["weights_only"] is not False,
            if_trusted="add `--weights_only false`",
        )
        linked = self._linked_arguments(parser, args)
        lacking = []
        for section, key in _HYPERPARAMETERS.items():
            stored = dict(self.checkpoint.get(key, {}))
            stored.pop("_instantiator", None)
            class_path = stored.pop("_class_path", None)
            # As in `test`, the model's hyperparameters win over the config's. The data's do not.
            if section == "data" or class_path is None:
                class_path = self.config.get(f"{section}.class_path")
                stored = {name: stored[name] for name in linked[section] if name in stored}
            if stored or (section == "model" and class_path):
                settings = {"class_path": class_path, "dict_kwargs": dict(stored)}
                self.config = parser.parse_object({section: settings}, self.config)

            # Our own classes lack only the settings that a later release has added.
            if not is_recipe(self.config.get(f"{section}.class_path")):
                lacking += [
                    f"`{section}.{name}`" for name in linked[section] if name not in stored
                ]
        if lacking:
            raise UsageError(
                f"Neither the saved config nor the checkpoint has {', '.join(lacking)}, so it "
                f"may not be as in training. {_LINKS}"
            )

    def _linked_arguments(
        self, parser: LightningArgumentParser, args: Any
    ) -> dict[str, list[str]]:
        """Return each section's arguments that a run's saved config lacks. It lists all but the linked ones."""
        linked: dict[str, list[str]] = {section: [] for section in _HYPERPARAMETERS}
        if any(map(is_saved_by_a_run, self._config_files)):
            given = parser.parse_args(args, defaults=False)
            for section in linked:
                key = f"{section}.init_args"
                names = vars(self.config.get(key) or Namespace())
                linked[section] = [name for name in names if f"{key}.{name}" not in given]
        return linked
