"""A trained checkpoint with its config: the model with its weights, and the data as it was split in training."""

import warnings
from collections.abc import Sized
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import ArgsType, LightningArgumentParser
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_fax._commands.configured import ConfiguredCommand
from lightning_fax._commands.provenance import changed_settings
from lightning_fax._data.setting_up import generator_states, setup_keeping_split
from lightning_fax._data.wrapper import unwrapped
from lightning_fax._model import checkpoints
from lightning_fax._model.runner import whole_loader
from lightning_fax._util.checks import UsageError
from lightning_fax.data import SelMixDataModule
from lightning_fax.recipes import ImageClassifier
from lightning_fax.recipes._image_data import ImageData

_KEYS = {
    "input_key": "the inputs",
    "target_key": "the labels",
    "group_key": "the groups",
    "keep_together": "the patient, user or day, whose rows are not independent",
}
_DATA_HOOKS = ("prepare_data", "setup", "train_dataloader", "val_dataloader", "test_dataloader")
_STAGES = {
    "train": "fit",
    "val": "fit",
    "test": "test",
}  # many DataModules make their validation set in `fit` alone


class CheckpointCommand(ConfiguredCommand):
    """Mistakes in the options show as it is built. ``restore`` then does the slow part.

    Attributes:
        checkpoint: What the file of `--ckpt_path` holds.
        data: The DataModule, with the batch keys that the options give.
        inputs: The files that no result may replace.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.inputs = [
            self.config["ckpt_path"],
            self.selmix_setting("init_from"),
            *self.files_read,
        ]
        self.data = self._with_keys(self.datamodule or self._modules_own_data())
        self._stage: str | None = None
        self._loaders: dict[str, Any] = {}

    def add_own_arguments(self) -> None:
        self.add_own(
            "--ckpt_path",
            type=str | None,
            metavar="FILE",
            help="The trained checkpoint. It is not changed.",
        )
        for key, held in _KEYS.items():
            self.add_own(
                f"--{key}",
                type=int | str | None,
                metavar="KEY",
                help=f"The batch field with {held}.",
            )
        self.add_own(
            "--multilabel",
            type=bool | None,
            metavar="true",
            help="Whether a sample has several labels. By default, the targets show that.",
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """As in `test`, the hyperparameters in the checkpoint win over the config's."""
        super().parse_arguments(parser, args)
        self._is_seeded = not isinstance(
            self.config["seed_everything"], bool
        )  # Lightning then fills in a seed
        if self.config["ckpt_path"] is None:
            raise UsageError("Name the trained checkpoint, with `--ckpt_path FILE`.")
        self.checkpoint = checkpoints.read(
            self.config["ckpt_path"],
            "--ckpt_path",
            weights_only=self.config["weights_only"] is not False,
            if_trusted="add `--weights_only false`",
        )
        stored = {
            key: value
            for key, value in self.checkpoint.get("hyper_parameters", {}).items()
            if key != "_instantiator"
        }
        if "_class_path" in stored:
            model = {"class_path": stored.pop("_class_path"), "dict_kwargs": stored}
            self.config = parser.parse_object({"model": model}, self.config)

    def selmix_setting(self, name: str) -> Any:
        return getattr(self.config_init["selmix"], name, None)

    def restore(self, split: str) -> None:
        """Call the hooks that `validate` or `test` would, in Lightning's order, and load the checkpoint."""
        model, data, trainer = self.model, unwrapped(self.data), self.trainer
        model.trainer, data.trainer, vars(trainer)["datamodule"] = trainer, trainer, data
        data.prepare_data()
        if self.datamodule is not None:
            model.prepare_data()
        before = generator_states()
        self._set_up(split)
        if generator_states() != before and not self._is_seeded and self.datamodule is not None:
            warnings.warn(
                "The data's `setup` draws random numbers, and the config has no seed. If it draws the split, these "
                "samples may have been trained on. Use the config.yaml that the run saved, which has its seed.",
                stacklevel=1,
            )
        if isinstance(model, ImageClassifier) and checkpoints.is_bare(self.checkpoint):
            model.setup("fit")  # only the data can give it its classes
        elif self.datamodule is not None:
            model.setup("test" if split == "test" else "validate")
        model.configure_model()
        checkpoints.load_weights(model, self.checkpoint, self.config["ckpt_path"], "--ckpt_path")
        self._restore_data(data)

    def has(self, split: str) -> bool:
        return is_overridden(f"{split}_dataloader", unwrapped(self.data))

    def loader(self, split: str) -> Any:
        """Return the first loader of "train", "val" or "test", or None if it has nothing.

        The data is set up for that split again if another came in between. The loader is made only once, since a
        ``setup`` that has cleared a split might draw it anew.
        """
        if not self.has(split):
            return None
        self._set_up(split)
        if split not in self._loaders:
            loaders = getattr(unwrapped(self.data), f"{split}_dataloader")()
            self._loaders[split] = None if loaders is None else whole_loader(loaders)
        loader = self._loaders[split]
        is_empty = (
            isinstance(samples := getattr(loader, "dataset", loader), Sized) and len(samples) == 0
        )
        return None if is_empty else loader

    def _set_up(self, split: str) -> None:
        data, stage = unwrapped(self.data), _STAGES[split]
        if self._stage is None:
            data.setup(stage)
        elif self._stage != stage:
            setup_keeping_split(data, stage)
        self._stage = stage

    def _restore_data(self, data: LightningDataModule) -> None:
        if (state := checkpoints.data_state(self.checkpoint, data)) is not None:
            data.load_state_dict(state)
        elif isinstance(data, ImageData):
            warnings.warn(
                "The checkpoint does not list the images that it was trained on. Those that are drawn for validation "
                "and testing were held out only if the files and the data's settings are as they were then.",
                stacklevel=1,
            )
        if changes := changed_settings(self.checkpoint, data):
            warnings.warn(
                f"The data's settings are not those that the checkpoint was trained with: {'; '.join(changes)}. If "
                "they decide the split, these samples may have been trained on. Use the run's saved config.yaml.",
                stacklevel=1,
            )

    def _modules_own_data(self) -> LightningDataModule:
        data = LightningDataModule()
        vars(data).update(
            {
                hook: getattr(self.model, hook)
                for hook in _DATA_HOOKS
                if is_overridden(hook, self.model)
            }
        )
        return data

    def _with_keys(self, data: LightningDataModule) -> LightningDataModule:
        keys = {
            key: self.config[key] for key in (*_KEYS, "multilabel") if self.config[key] is not None
        }
        if keys and isinstance(data, SelMixDataModule):
            raise UsageError(
                f"This config's `selmix` section sets the batch fields, so `--{next(iter(keys))}` does not apply. "
                f"Give it as `--selmix.{next(iter(keys))}`."
            )
        return SelMixDataModule(data, **keys) if keys else data
