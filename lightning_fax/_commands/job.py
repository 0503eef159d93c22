"""What a command on a checkpoint works with: the model with its weights, and the data as it was split in training."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

from lightning_fax._commands.config import CKPT_PATH, Config
from lightning_fax._commands.usage import Command, Option
from lightning_fax._data.columns import class_names_in
from lightning_fax._data.setting_up import check_split, generator_states
from lightning_fax._data.source import Source
from lightning_fax._data.wrapper import layout_of
from lightning_fax._model import checkpoints
from lightning_fax._model.learned import Learned
from lightning_fax._model.runner import Runner, whole_loader
from lightning_fax._util import draws
from lightning_fax._util.trainer import overrides
from lightning_fax.recipes import ImageClassifier
from lightning_fax.recipes._image_data import ImageData

_FIELDS = {
    "input_key": "the inputs",
    "target_key": "the labels",
    "group_key": "the groups",
    "keep_together": "the patient, user or day, whose rows are not independent",
}
JOB_OPTIONS = [
    CKPT_PATH,
    *(
        Option(
            f"--{name}", type=int | str | None, metavar="KEY", help=f"The batch field with {what}."
        )
        for name, what in _FIELDS.items()
    ),
    Option(
        "--multilabel",
        type=bool | None,
        metavar="true",
        help="Whether a sample has several labels. By default, the targets show that.",
    ),
]
_DATA_HOOKS = ("prepare_data", "setup", "train_dataloader", "val_dataloader", "test_dataloader")
_LOADER_SETTING = re.compile(r"batch_size|workers|pin_memory|prefetch")  # these choose no samples


class Job:
    """A config, a checkpoint and their data.

    Creating one shows the mistakes in the options. ``restore`` then does the slow part.

    Args:
        command: The command, whose options must include ``JOB_OPTIONS``.
        arguments: What follows the command's name on the command line.

    Attributes:
        config: The settings and the options.
        checkpoint: What the file of `--ckpt_path` holds.
        model: The module that the config builds. It has its trained weights after ``restore``.
        data: The DataModule.
        source: Gives the loaders of ``data``, with the batch fields that the options name.
        runner: Runs the model on the config's first device.
    """

    def __init__(self, command: Command, arguments: Sequence[str]) -> None:
        self.config = Config(command, arguments)
        self.checkpoint = self.config.checkpoint
        self.model = self.config.model
        self.data = self.config.datamodule or _data_of(self.model)
        self._training_states: bytes | None = None
        self._trained_with: Any = None
        self.new_source()

    def new_source(self) -> None:
        """Start with a source that has not set the data up yet, and with a runner on it."""
        fields = {name: self.config[name] for name in (*_FIELDS, "multilabel")}
        self.source = Source(self.data, layout_of(self.data).with_options(**fields))
        self.source.training_states = self._training_states
        self.source.trained_with = self._trained_with
        self.runner = Runner(self.model, self.source, self.config.trainer)

    def restore(self, *splits: str) -> str | None:
        """Set up the data and load the checkpoint, in the order of Lightning's `validate` and `test`.

        Returns:
            The first of ``splits`` that has samples, or None if none has.
        """
        present = [split for split in splits if self.source.has(split)]
        if not present:
            return None
        self._set_up(present[0])
        checkpoints.load_weights(
            self.model, self.checkpoint, self.config["ckpt_path"], "--ckpt_path"
        )
        _restore_data(self.source.base, self.checkpoint)
        self._trained_with = self.source.trained_with = self._loader_of_the_run()
        return next(filter(self.source.has_samples, present), None)

    def loader(self, split: str) -> Any:
        """Set the data up for a split that has samples, and return its loader."""
        return whole_loader(self.source.loader(split))

    def learned(self) -> Learned:
        """Return what finds the rows that the model has learned from. The data is left as it stands."""
        # The training data need not be on this machine.
        with suppress(Exception), self.runner, self.source.restoring():
            loader = self.source.loader("train")
            if loader is not None:
                learned = Learned(self.model, self.source, loader)
                learned.load_training()
                return learned
        return Learned(self.model, self.source)

    def class_names(self, split: str) -> Sequence[str] | None:
        """Return the names that the data gives its classes, before the model has shown how many it predicts."""
        dataset = getattr(self.loader(split), "dataset", None)
        return self.source.layout.class_names or class_names_in(self.source.base, dataset)

    def _loader_of_the_run(self) -> Any:
        """Return the training loader under the checkpoint's numbers, such as a seed or a fold, if some have changed."""
        data = self.source.base
        stored = self.checkpoint.get(data.CHECKPOINT_HYPER_PARAMS_KEY, {})
        numbers = {
            name: stored[name]
            for name in _changed_names(stored, data.hparams)
            if isinstance(stored[name], int | float)
        }
        if not numbers or checkpoints.data_state(self.checkpoint, data) is not None:
            return None
        settings = {name: value for name, value in data.hparams.items() if name[0] != "_"}
        # The hyperparameters need not be all that it takes to build the data. The warning stands.
        with suppress(Exception), draws.isolated():
            source = Source(type(data)(**settings | numbers))
            source.training_states = self._training_states
            return source.loader("train")
        return None

    def _set_up(self, split: str) -> None:
        """Attach the Trainer, and call the hooks that come before a checkpoint is loaded."""
        trainer = self.config.trainer
        self.model.trainer = trainer
        self.source.base.trainer = trainer
        vars(trainer)["datamodule"] = self.source.base

        # Without a DataModule, the source calls the model's `prepare_data` and `setup`.
        has_datamodule = self.config.datamodule is not None
        self.source.prepare()
        if has_datamodule:
            self.model.prepare_data()

        before = generator_states()
        if self.config.is_seeded:
            self._training_states = self.source.training_states = before
        earlier = dict(vars(self.source.base))
        self.source.set_up(split, keep_split=False)
        # Data that stores its state may store its split there.
        is_stored = checkpoints.data_state(self.checkpoint, self.source.base) is not None
        if generator_states() != before and not is_stored:
            check_split(self.source.base, "test" if split == "test" else "fit", earlier)

        if isinstance(self.model, ImageClassifier) and checkpoints.is_bare(self.checkpoint):
            self.model.setup("fit")  # only the data can give it its classes
        elif has_datamodule:
            self.model.setup("test" if split == "test" else "validate")
        self.model.configure_model()


def _data_of(model: LightningModule) -> LightningDataModule:
    """Return a DataModule that calls the data hooks of a module with its own loaders."""
    data = LightningDataModule()
    for hook in _DATA_HOOKS:
        if overrides(model, hook):
            setattr(data, hook, getattr(model, hook))
    return data


def _restore_data(data: LightningDataModule, checkpoint: dict[str, Any]) -> None:
    """Load the data's state, and warn where its split may not be that of the training run."""
    state = checkpoints.data_state(checkpoint, data)
    if state is not None:
        data.load_state_dict(state)
    elif isinstance(data, ImageData):
        warnings.warn(
            "The checkpoint does not list the images that it was trained on. Those that are drawn "
            "for validation and testing were held out only if the files and the data's settings "
            "are as they were then.",
            stacklevel=1,
        )

    changes = _changed_settings(checkpoint.get(data.CHECKPOINT_HYPER_PARAMS_KEY, {}), data.hparams)
    if changes:
        warnings.warn(
            "The data's settings are not those that the checkpoint was trained with: "
            f"{'; '.join(changes)}. If they decide the split, these samples may have been trained "
            "on. Use the run's saved config.yaml.",
            stacklevel=1,
        )


def _changed_names(stored: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    """Return the data's hyperparameters that differ from the checkpoint's, and may choose samples."""
    names = [name for name in present if name[0] != "_" and not _LOADER_SETTING.search(name)]
    return [
        name
        for name in names
        if name in stored and _comparable(stored[name]) != _comparable(present[name])
    ]


def _changed_settings(stored: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each of the data's hyperparameters that differs from the checkpoint's."""
    changes = []
    for name in _changed_names(stored, present):
        then = stored[name]
        now = present[name]
        # Only numbers are quoted. The page goes to others, and a text may hold a password.
        if all(isinstance(value, int | float | None) for value in (then, now)):
            changes.append(f"`{name}` was {then} and is {now}")
        else:
            changes.append(f"`{name}` differs")
    return changes


def _comparable(value: Any) -> Any:
    """Return a value as a config would give it: a list for a tuple, and a text for a path or another object."""

    def without_address(part: Any) -> str:
        return re.sub(r" at 0x\w+", "", str(part))

    return json.loads(json.dumps(value, skipkeys=True, default=without_address))
