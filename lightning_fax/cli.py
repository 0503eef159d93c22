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

from lightning_fax._commands import ckpt_path, saved_config
from lightning_fax._commands.errors import BriefParser, exit_on_mistake, refuse_repeated_keys
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import callbacks_of
from lightning_fax.callbacks import AlphaScheduler, SelMixFineTune
from lightning_fax.data import FaXDataModule, SelMixDataModule
from lightning_fax.focus._combined import AnyFocus
from lightning_fax.sampling import Proportional, ScaledSoftmax, Softmax
from lightning_fax.schedules import Constant, Linear, PiecewiseLinear, Step

__all__ = ["FaXCLI"]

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

    _config_files: Sequence[Path] = ()  # it stays empty if a subclass parses by itself

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("parser_class", BriefParser)
        if len(args) < 3:  # the third is `save_config_callback`
            kwargs.setdefault("save_config_callback", _SaveConfig)
        with exit_on_mistake():
            try:
                super().__init__(*args, **kwargs)
            except UsageError:
                raise
            except Exception as error:
                # There is no config yet if it was the parsing that failed.
                subcommand = getattr(self, "config", {}).get("subcommand")
                if subcommand:
                    ckpt_path.explain(error, self.config[subcommand].get("ckpt_path"), subcommand)
                raise

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_core_arguments_to_parser(parser)
        for name, section in {"fax": _fax, "selmix": _selmix}.items():
            parser.add_argument(
                f"--{name}",
                type=section | bool | None,
                default=False,
                help="The arguments of its callback and its wrapper, or true for the defaults.",
            )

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
        subcommand = self.config.get("subcommand")
        config = self.config[subcommand] if subcommand else self.config
        saved_config.keep_image_defaults(config, self._config_files)

    def instantiate_classes(self) -> None:
        self.parser.add_instantiator(_instantiate, object)
        super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        trainer = super().instantiate_trainer(**kwargs)
        config = self.config_init[self.subcommand] if self.subcommand else self.config_init
        callbacks = callbacks_of(trainer)

        fax = self._section(config, "fax", _fax)
        selmix = self._section(config, "selmix", _selmix)
        if fax and selmix:  # SelMix follows the focus, and the schedule is unused
            self.datamodule = self._wrapped(FaXDataModule, fax, "Having both sections")
        if selmix:
            callbacks.insert(0, self._callback(SelMixFineTune, SelMixDataModule, selmix))
        elif fax:
            callbacks.insert(0, self._callback(AlphaScheduler, FaXDataModule, fax))

        for callback in callbacks:
            if isinstance(callback, _SaveConfig):
                callback.inputs = [file.resolve() for file in self._config_files]
        self._warn_of_weights(config.get("ckpt_path"), selmix)
        has_writer = any(isinstance(callback, BasePredictionWriter) for callback in callbacks)
        if self.subcommand == "predict" and not has_writer:
            rank_zero_warn(
                "`predict` writes nothing, as `trainer.callbacks` has no `BasePredictionWriter`. "
                "For a table of a folder's images, use `lightning-fax classify CKPT FOLDER --out "
                "predictions.csv`; for scores, `lightning-fax report`."
            )
        return trainer

    def after_fit(self) -> None:
        """Print the checkpoint's name, since that of a second run gets a new one."""
        saver = self.trainer.checkpoint_callback
        if isinstance(saver, ModelCheckpoint) and saver.best_model_path:
            rank_zero_info(f"Saved the model as {saver.best_model_path}")

    def _section(self, config: Namespace, name: str, kind: type) -> Any:
        """Return a section's settings as an instance of ``kind``, or None if it is turned off."""
        section = config.get(name)
        if section is None:
            raise UsageError(
                f"The `{name}` section is empty. Write `{name}: true` for its defaults, or "
                "`false`."
            )
        if section is False:
            return None
        return kind() if section is True else section

    def _callback(self, kind: type, wrapper: type, section: Any) -> Any:
        """Build a section's callback, and wrap the DataModule. Without one, the callback takes the model's loaders."""
        of_callback = _settings(kind, section)
        of_wrapper = _settings(wrapper, section)
        needs_wrapper = [name for name in of_wrapper if name not in of_callback]
        if self.datamodule is None and not needs_wrapper:
            return kind(**of_callback)
        self.datamodule = self._wrapped(wrapper, section, f"Setting {', '.join(needs_wrapper)}")
        return kind(**{name: of_callback[name] for name in of_callback.keys() - of_wrapper.keys()})

    def _wrapped(self, wrapper: type, section: Any, reason: str) -> Any:
        if self.datamodule is None:
            raise UsageError(f"{reason} needs a DataModule. Add a `data` section.")
        return wrapper(self.datamodule, **_settings(wrapper, section))

    def _warn_of_weights(self, checkpoint: str | None, selmix: Any) -> None:
        """Warn if the run starts from untrained weights, or from a checkpoint that a later run has followed."""
        init_from = selmix and selmix.init_from
        ckpt_path.warn_of_later_runs(checkpoint)
        ckpt_path.warn_of_later_runs(init_from)
        if checkpoint is not None:
            return
        if self.subcommand in ("validate", "test", "predict"):
            rank_zero_warn(
                f"`{self.subcommand}` has no `--ckpt_path`, so it runs the model's initial "
                "weights."
            )
        elif self.subcommand == "fit" and selmix and not init_from:
            rank_zero_warn(
                "`selmix` has no `init_from`, so it fine-tunes the model's initial weights."
            )


class _SaveConfig(SaveConfigCallback):
    """Saves a run's config as Lightning does, but under another name if the user's own file has that one."""

    inputs: Sequence[Path] = ()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = trainer.log_dir
        if Path(f"{folder}/{self.config_filename}").resolve() in self.inputs:
            self.config_filename = f"used-{self.config_filename}"
        try:
            super().setup(trainer, pl_module, stage)
        except RuntimeError as error:
            files, path = url_to_fs(f"{folder}/{self.config_filename}")
            if self.overwrite or not files.isfile(path):
                raise
            raise UsageError(
                f"{path} is from an earlier run. Give each run its own folder, with "
                "`--trainer.default_root_dir`, or leave the logger on, which numbers the runs."
            ) from error


def _files_behind(config: Namespace) -> list[Path]:
    """Return the config files that jsonargparse read: those of `--config`, and the sections that are files."""
    found = []
    for key, value in config.items():
        if key.rpartition(".")[2] in ("config", "__path__"):
            found += value if isinstance(value, list) else [value]
    return [Path(file) for file in found if isinstance(file, PathLike) and Path(file).is_file()]


def _instantiate(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """Build an object of the config, and exit at once on a mistake.

    Where a setting may have several types, jsonargparse would keep only the text of what a constructor raised.
    """
    with exit_on_mistake():
        return kind(*args, **kwargs)


def _parameters(kind: type) -> list[inspect.Parameter]:
    """Return the parameters of a callback or a wrapper that its section holds."""
    parameters = inspect.signature(kind).parameters.values()
    return [parameter for parameter in parameters if parameter.name != "base"]


def _settings(kind: type, section: Any) -> dict[str, Any]:
    """Return the arguments of a callback or a wrapper that a section changes. A setting of None leaves the default."""
    settings = {}
    for parameter in _parameters(kind):
        value = getattr(section, parameter.name)
        # The parser turns a tuple into a list.
        given = tuple(value) if isinstance(value, list) else value
        is_default = type(given) is type(parameter.default) and given == parameter.default
        if value is not None and not is_default:
            settings[parameter.name] = value
    return settings


def _section_class(name: str, *kinds: type) -> Any:
    """Make a section's dataclass from the signatures and docstrings of ``kinds``, so that they cannot drift apart."""
    fields = {}  # where the callback and the wrapper share a setting, the wrapper's stands
    docstring = f"The {name} section.\n\nArgs:"
    for kind in kinds:
        for parameter in _parameters(kind):
            annotation = _CONFIG_TYPES.get(parameter.name, parameter.annotation)
            # A default that is an object, such as a schedule, cannot be written into a config.
            default = None if callable(parameter.default) else parameter.default
            fields[parameter.name] = parameter.name, annotation, default
        _, _, from_arguments = inspect.cleandoc(kind.__doc__ or "").partition("Args:")
        docstring += from_arguments.partition("\n\n")[0]
    namespace = {"__doc__": docstring}
    section = dataclasses.make_dataclass(f"_{name}", fields.values(), namespace=namespace)
    section.__module__ = __name__
    return section


# jsonargparse and pickle find these classes by their names in this module.
_fax = _section_class("fax", AlphaScheduler, FaXDataModule)
_selmix = _section_class("selmix", SelMixFineTune, SelMixDataModule)
