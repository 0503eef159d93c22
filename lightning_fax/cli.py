"""A LightningCLI with ``fax:`` and ``selmix:`` sections."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from fsspec import url_to_fs
from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.cli import (
    ArgsType,
    LightningArgumentParser,
    LightningCLI,
    SaveConfigCallback,
)
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_fax._commands import ckpt_path
from lightning_fax._commands.config_errors import BriefParser, refuse_repeated_keys
from lightning_fax._commands.errors import exit_on_mistake
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import callbacks_of
from lightning_fax.callbacks import AlphaScheduler, SelMixFineTune
from lightning_fax.data import FaXDataModule, SelMixDataModule
from lightning_fax.focus._combined import AnyFocus
from lightning_fax.sampling import Proportional, ScaledSoftmax, Softmax
from lightning_fax.schedules import Constant, Linear, PiecewiseLinear, Step

__all__ = ["FaXCLI"]

_METHODS: dict[str, tuple[type, type]] = {
    "fax": (AlphaScheduler, FaXDataModule),
    "selmix": (SelMixFineTune, SelMixDataModule),
}
# Naming the built-in classes lets a config give them by their short names.
_CONFIG_TYPES: dict[str, Any] = {
    "schedule": Linear | Constant | Step | PiecewiseLinear | Callable[..., Any] | None,
    "focus": AnyFocus | None,
    "sampling": ScaledSoftmax | Proportional | Softmax | Callable[..., Any] | None,
}


class FaXCLI(LightningCLI):
    """A drop-in ``LightningCLI`` with two optional top-level sections, ``fax`` and ``selmix``.

    Each holds, flat, the arguments of its callback and its wrapper. The DataModule is wrapped after it is built, so
    existing configs and linked arguments stay as they are. A mistake in the settings ends the program with its
    message, and no traceback.

    Args:
        *args: Those of `LightningCLI`.
        **kwargs: Those of `LightningCLI`.

    Raises:
        SystemExit: On a mistake in the settings, with its message.

    Examples:
        >>> from lightning_fax.recipes import Classifier, LongTailedDigits
        >>> args = ["--model.network=SmallConvNet", "--model.network.channels=1", "--selmix.objective=min_recall"]
        >>> cli = FaXCLI(Classifier, LongTailedDigits, args=args, run=False, seed_everything_default=False)
        >>> type(cli.datamodule).__name__
        'SelMixDataModule'
    """

    _config_files: Sequence[Path] = ()  # stays so where a subclass parses by itself

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("parser_class", BriefParser)
        if len(args) < 3:
            kwargs.setdefault("save_config_callback", _SaveConfig)
        with exit_on_mistake():
            try:
                super().__init__(*args, **kwargs)
            except Exception as error:
                if not isinstance(error, UsageError) and (
                    name := getattr(self, "config", {}).get("subcommand")
                ):
                    ckpt_path.explain(error, self.config[name].get("ckpt_path"), name)
                raise

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        try:
            super().parse_arguments(parser, args)
        except UnicodeDecodeError as error:
            raise UsageError(
                f"A config file is not UTF-8 text ({error}). Save it as UTF-8."
            ) from error
        self._config_files = _files_behind(self.config)
        for file in self._config_files:
            refuse_repeated_keys(file)

    def instantiate_classes(self) -> None:
        self.parser.add_instantiator(_instantiate, object)
        super().instantiate_classes()

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_core_arguments_to_parser(parser)
        for name, (callback, wrapper) in _METHODS.items():
            summary = f"The arguments of {callback.__name__} and {wrapper.__name__}, or true for the defaults."
            parser.add_argument(
                f"--{name}", type=_SECTIONS[name] | bool | None, default=False, help=summary
            )

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        trainer = super().instantiate_trainer(**kwargs)
        config = self.config_init[self.subcommand] if self.subcommand else self.config_init
        for name, (callback, wrapper) in _METHODS.items():
            if (section := config.get(name)) is None:
                raise UsageError(
                    f"The `{name}` section is empty. Write `{name}: true` for its defaults, or `false`."
                )
            if section is not False:
                section = _SECTIONS[name]() if section is True else section
                if self.datamodule is None:
                    raise UsageError(
                        f"The `{name}` section wraps a DataModule. Add a `data` section."
                    )
                self.datamodule = wrapper(self.datamodule, **_given(section, wrapper))
                if name == "selmix" or not config.get(
                    "selmix"
                ):  # SelMix follows the focus, with no schedule
                    callbacks_of(trainer).insert(0, callback(**_given(section, callback)))
        for saver in callbacks_of(trainer):
            if isinstance(saver, _SaveConfig):
                saver.inputs = [file.resolve() for file in self._config_files]
        self._warn_of_initial_weights(config)
        for path in filter(
            None, (config.get("ckpt_path"), getattr(config["selmix"], "init_from", None))
        ):
            ckpt_path.warn_of_later_runs(path)
        if self.subcommand == "predict":
            self._warn_of_lost_predictions(trainer)
        return trainer

    def after_fit(self) -> None:
        """Name the checkpoint, since a second run's gets a new name."""
        if (
            isinstance(saver := self.trainer.checkpoint_callback, ModelCheckpoint)
            and saver.best_model_path
        ):
            rank_zero_info(f"Saved the model as {saver.best_model_path}")

    def _warn_of_lost_predictions(self, trainer: Trainer) -> None:
        if not any(
            isinstance(callback, BasePredictionWriter) for callback in callbacks_of(trainer)
        ):
            rank_zero_warn(
                "`predict` writes nothing, as `trainer.callbacks` has no `BasePredictionWriter`. For a table of a "
                "folder's images, use `lightning-fax classify CKPT FOLDER --out predictions.csv`; for scores, "
                "`lightning-fax report`."
            )

    def _warn_of_initial_weights(self, config: Any) -> None:
        if config.get("ckpt_path") is not None:
            return
        if self.subcommand in ("validate", "test", "predict"):
            rank_zero_warn(
                f"`{self.subcommand}` has no `--ckpt_path`, so it runs the model's initial weights."
            )
        elif (
            self.subcommand == "fit"
            and config["selmix"]
            and not getattr(config["selmix"], "init_from", None)
        ):
            rank_zero_warn(
                "`selmix` has no `init_from`, so it fine-tunes the model's initial weights."
            )


class _SaveConfig(SaveConfigCallback):
    inputs: Sequence[Path] = ()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if (
            Path(f"{trainer.log_dir}/{self.config_filename}").resolve() in self.inputs
        ):  # the user's own file
            self.config_filename = f"used-{self.config_filename}"
        try:
            super().setup(trainer, pl_module, stage)
        except RuntimeError as error:
            files, path = url_to_fs(f"{trainer.log_dir}/{self.config_filename}")
            if self.overwrite or not files.isfile(path):
                raise
            raise UsageError(
                f"{path} is from an earlier run. Give each run its own folder, with `--trainer.default_root_dir`, or "
                "leave the logger on, which numbers the runs."
            ) from error


def _files_behind(config: Namespace) -> list[Path]:
    """Return the config files that jsonargparse read: those of `--config`, and the sections that are files."""
    found = []
    for key, value in config.items():
        if key.rpartition(".")[2] in ("config", "__path__"):
            found += [
                Path(file)
                for file in (value if isinstance(value, list) else [value])
                if isinstance(file, PathLike)
            ]
    return [file for file in found if file.is_file()]


def _instantiate(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """Where a setting may have several types, jsonargparse keeps only the text of what its constructor raised."""
    with exit_on_mistake():
        return kind(*args, **kwargs)


def _options(kind: type) -> list[inspect.Parameter]:
    return [
        parameter
        for parameter in inspect.signature(kind).parameters.values()
        if parameter.name != "base"
    ]


def _given(section: Any, kind: type) -> dict[str, Any]:
    return {
        option.name: value
        for option in _options(kind)
        if (value := getattr(section, option.name)) is not None
    }


def _section(name: str, kinds: tuple[type, ...]) -> Any:
    """Build the section from the signatures, so that the two cannot drift apart."""
    fields = [
        (
            option.name,
            _CONFIG_TYPES.get(option.name, option.annotation),
            None if callable(option.default) else option.default,
        )
        for kind in kinds
        for option in _options(kind)
    ]
    documented = (
        inspect.cleandoc(kind.__doc__ or "").partition("Args:")[2].partition("\n\n")[0]
        for kind in kinds
    )
    namespace = {
        "__doc__": f"The {name} section.\n\nArgs:{''.join(documented)}",
        "__module__": __name__,
    }
    section = dataclasses.make_dataclass(f"_{name}", fields, namespace=namespace)
    section.__module__ = __name__
    return section


_fax, _selmix = (
    _section(name, kinds) for name, kinds in _METHODS.items()
)  # named, so that they can be pickled
_SECTIONS = {"fax": _fax, "selmix": _selmix}
