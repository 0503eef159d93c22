"""What `report` and `compare` share: a checkpoint with its held-out data and its objective, and the page at the end."""

import argparse
import dataclasses
import warnings
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import ArgsType, LightningArgumentParser
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_fax._commands.configured import ConfiguredCommand
from lightning_fax._commands.provenance import changed_settings, paths_among
from lightning_fax._commands.requirements import Requirement, constrained
from lightning_fax._core.checks import UsageError
from lightning_fax._core.files import atomic_write, check_output
from lightning_fax._core.tables import show
from lightning_fax._extract.labels import class_names_of, exposed_labels
from lightning_fax._extract.runner import whole_loader
from lightning_fax._lightning import checkpoints
from lightning_fax._lightning.splits import generator_states, setup_keeping_split
from lightning_fax._lightning.trainer import first_of
from lightning_fax._lightning.wrapper import layout_of, unwrapped
from lightning_fax._render.page import Page, write
from lightning_fax.data import SelMixDataModule
from lightning_fax.objectives import Objective
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.recipes import ImageClassifier
from lightning_fax.recipes._image_data import ImageData

FLOORS_BROKEN = 3  # the exit status; 1 and 2 are errors
_KEYS = {"input_key": "inputs", "target_key": "labels", "group_key": "groups"}
_DATA_HOOKS = ("prepare_data", "setup", "train_dataloader", "val_dataloader", "test_dataloader")
_STAGES = {"val": "fit", "test": "test"}  # many DataModules make their validation set in `fit` alone


class Assessment(ConfiguredCommand):
    """Mistakes in the options show as it is built. ``restore`` then does the slow part."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._requirements = [Requirement.parse(str(text)) for text in _listed(self.config["require"])]
        chosen = self.config_init["objective"] or self.selmix_setting("objective") or "mean_recall"
        self._unconstrained = as_objective(chosen)
        self.inputs = [self.config["ckpt_path"], self.selmix_setting("init_from"), *self.files_read]
        if check_output(self.config["out"], self.inputs).suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"`--out` is a web page, so {self.config['out']} must end in .html.")
        self.data = self._with_keys(self.datamodule or self._modules_own_data())
        self._stages: set[str] = set()

    def add_own_arguments(self) -> None:
        add = self.add_own
        add("--ckpt_path", type=str | None, metavar="FILE", help="The trained checkpoint. It is never changed.")
        add(
            "--objective",
            type=Objective | Callable[..., Any] | str | None,
            metavar="NAME",
            help="Such as accuracy, min_recall or worst_group. Default: the `selmix` section's, or mean_recall.",
        )
        add(
            "--require",
            action=_Append,
            metavar="FLOOR",
            help='Such as "recall[melanoma]>=0.9", "recall>=0.8" (every class), "recall[cat]@each>=0.8" (every group), '
            f'"accuracy>=0.7" or "gap(recall[cat])<=0.05". Repeat it for several. '
            f"If one is broken, the exit status is {FLOORS_BROKEN}.",
        )
        add(
            "--confidence",
            type=float | None,
            metavar="LEVEL",
            help="Hold those floors at the low end of this interval, such as 0.95. All must be on recall, precision "
            "or coverage.",
        )
        add("--out", default="report.html", metavar="FILE", help="The page. Default: report.html.")
        add(
            "--thumbnails",
            type=bool,
            default=True,
            metavar="false",
            help="Leave every image and text of the data off the page.",
        )
        for key, held in _KEYS.items():
            add(f"--{key}", type=int | str | None, metavar="KEY", help=f"The batch field with the {held}.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """As in `test`, the hyperparameters in the checkpoint win over the config's."""
        super().parse_arguments(parser, args)
        if self.config["ckpt_path"] is None:
            raise UsageError("Name the trained checkpoint, with `--ckpt_path FILE`.")
        self.checkpoint = checkpoints.read(
            self.config["ckpt_path"],
            "--ckpt_path",
            weights_only=self.config["weights_only"] is not False,
            if_trusted="add `--weights_only false`",
        )
        stored = {
            key: value for key, value in self.checkpoint.get("hyper_parameters", {}).items() if key != "_instantiator"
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
        """Return the first loader of "val" or "test", or None if it has nothing."""
        if not self.has(split):
            return None
        self._set_up(split)
        loader = whole_loader(getattr(self.data, f"{split}_dataloader")())
        is_empty = isinstance(samples := getattr(loader, "dataset", loader), Sized) and len(samples) == 0
        return None if is_empty else loader

    def objective(self, loader: Any) -> Objective:
        names = layout_of(self.data).class_names or class_names_of(None, self.data, getattr(loader, "dataset", None))
        floors = [requirement.constraint(names, self.config["confidence"]) for requirement in self._requirements]
        if self.config["confidence"] is not None and not floors:
            raise UsageError("`--confidence` applies to the floors of `--require`, and there are none.")
        return constrained(self._unconstrained, floors).bind(self._train_counts())

    def save_page(self, page: Page, cautions: Sequence[str]) -> None:
        facts = {**self._sources(), **page.facts}
        new = [caution for caution in dict.fromkeys(cautions) if caution not in page.warnings]
        with atomic_write(self.config["out"], self.inputs) as draft:
            write(dataclasses.replace(page, facts=facts, warnings=[*page.warnings, *new]), draft)
        show(f"Saved {self.config['out']}")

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

    def _sources(self) -> dict[str, str]:
        sources = {
            "Checkpoint": self.config["ckpt_path"],
            "Config": ", ".join(map(str, self._settings.files)),
            "Model": type(self.model).__name__,
            "Data": "" if self.datamodule is None else type(unwrapped(self.data)).__name__,
            **{f"Data's {name}": path for name, path in paths_among(self.settings_of("data")).items()},
        }
        return {label: text for label, text in sources.items() if text}

    @property
    def _is_seeded(self) -> bool:
        seeds = [value for key, value in self._settings.given if key == "seed_everything"]
        return bool(seeds) and not isinstance(seeds[-1], bool)

    def _train_counts(self) -> list[int] | None:
        """Only objectives on head and tail classes need them, and those say so if they are missing."""
        with suppress(Exception):
            dataset = first_of(unwrapped(self.data).train_dataloader()).dataset
            labels = exposed_labels(dataset, layout_of(self.data).target_keys[0])
            return None if labels is None else labels.bincount().tolist()
        return None

    def _set_up(self, split: str) -> None:
        if split not in self._stages:
            data = unwrapped(self.data)
            setup_keeping_split(data, _STAGES[split]) if self._stages else data.setup(_STAGES[split])
            self._stages.add(split)

    def _modules_own_data(self) -> LightningDataModule:
        data = LightningDataModule()
        vars(data).update({hook: getattr(self.model, hook) for hook in _DATA_HOOKS if is_overridden(hook, self.model)})
        return data

    def _with_keys(self, data: LightningDataModule) -> LightningDataModule:
        keys = {key: self.config[key] for key in _KEYS if self.config[key] is not None}
        if keys and isinstance(data, SelMixDataModule):
            raise UsageError(f"This config's `selmix` section has the keys. Give it as `--selmix.{next(iter(keys))}`.")
        return SelMixDataModule(data, **keys) if keys else data


class _Append(argparse.Action):
    """As argparse's "append", but a config may have given one value without a list."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, [*_listed(getattr(namespace, self.dest, None)), value])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
