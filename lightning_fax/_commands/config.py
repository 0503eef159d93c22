"""Reading the config and the overrides of `fit` for another command."""

import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser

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
        super().parse_arguments(parser, args)
        # After this, Lightning replaces `true` by a seed of its own.
        self.is_seeded = not isinstance(self.config["seed_everything"], bool)
        if CKPT_PATH not in self._options:
            return
        self.checkpoint = self._read_checkpoint()

        # As in `test`, the hyperparameters in the checkpoint win over the config's.
        stored = dict(self.checkpoint.get("hyper_parameters", {}))
        stored.pop("_instantiator", None)
        if "_class_path" in stored:
            model = {"class_path": stored.pop("_class_path"), "dict_kwargs": stored}
            self.config = parser.parse_object({"model": model}, self.config)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        trainer = super().instantiate_trainer(**_QUIET_TRAINER)
        if trainer.num_devices == 1:
            return trainer
        on_cpu = trainer.strategy.root_device.type == "cpu"
        first_device = 1 if on_cpu else trainer.device_ids[:1]
        return Trainer(**{**self["trainer"], **_QUIET_TRAINER, "devices": first_device})

    def _read_checkpoint(self) -> dict[str, Any]:
        if self.config["ckpt_path"] is None:
            raise UsageError("Name the trained checkpoint, with `--ckpt_path FILE`.")
        return checkpoints.read(
            self.config["ckpt_path"],
            "--ckpt_path",
            weights_only=self.config["weights_only"] is not False,
            if_trusted="add `--weights_only false`",
        )
