"""A user's data, with what our wrappers say about it. Outside a Trainer's loops, all set-up goes through here."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor, distributed, nn

from lightning_fax._data import class_names as names
from lightning_fax._data.columns import class_names_in, values_in
from lightning_fax._data.fields import SPLITS, Layout
from lightning_fax._data.groups import GroupKey, check_number
from lightning_fax._data.plain import as_datamodule
from lightning_fax._data.row_keys import group_keys, unit_keys
from lightning_fax._data.setting_up import drawing_from, setup_keeping_split
from lightning_fax._data.wrapper import Wrapper, layout_of, unwrapped
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import first_of, overrides

# A function from a batch, after the user's transfer hooks, to what the model is shown in its place.
View = Callable[[Any], Any]


class Focusing(Protocol):
    """What a FaXDataModule offers to the other features, as its attribute ``focusing``."""

    @property
    def hides_shortcut(self) -> bool: ...

    @property
    def mirror_scale(self) -> float: ...

    def focused_batch(self, batch: Any, index: int = 0) -> Any: ...

    def swapper(self, batches: Iterable[Any], transfer: View | None = None) -> View: ...

    def donors(self, batches: Iterable[Any], transfer: View | None = None) -> Any: ...

    def swapped_batch(self, batch: Any, index: int, donors: Any) -> Any: ...

    def original_inputs(self, batch: Any) -> Any: ...


class Pairs(Protocol):
    """What a SelMixDataModule offers to the other features, as its attribute ``pair_source``."""

    @property
    def given_labels(self) -> Any: ...

    def reset(self) -> None: ...

    def pool(self) -> Any: ...

    def pool_batches(self, indices: Tensor) -> Iterable[Any]: ...


class Source:
    """Gives the loader of each split, its class names, and the values that its samples carry.

    Creating one calls no hook. The hooks may read ``self.trainer``, so ask for loaders inside a ``Runner``.

    Args:
        data: The user's DataModule, one of our wrappers around it, or None where only a loader was given.
        layout: Where the batches keep what. By default, the wrapper says.

    Attributes:
        base: The user's own DataModule.
        focusing: The focus of a FaXDataModule, if it hides a shortcut.
        pairs: The pool and the labels of a SelMixDataModule.
        training_states: The ``generator_states`` with which the training run called ``setup``, where they are known.
            Every ``setup`` then starts from them, and so draws that run's split.
        trained_with: The training loader of that run, where it had other settings than this data.
    """

    def __init__(self, data: Any, layout: Layout | None = None) -> None:
        self.data = data
        self.base = unwrapped(data)
        self.layout = layout or layout_of(data)
        self.pairs: Pairs | None = _wrapper_part(data, "pair_source")
        focusing = _wrapper_part(data, "focusing")
        self.focusing: Focusing | None = focusing if focusing and focusing.hides_shortcut else None
        self.training_states: bytes | None = None
        self.trained_with: Any = None
        self._is_prepared = False
        self._stage: str | None = None
        self._loaders: dict[str, Any] = {}

    @classmethod
    def of(cls, data: Any, **options: Any) -> "Source":
        """Return the source of a user's ``data`` argument, which must have validation data.

        Args:
            data: A DataModule, a validation loader, or a mapping from splits to loaders.
            **options: Those of ``Layout.with_options``. They go before a wrapper's own.
        """
        data = as_datamodule(data)
        source = cls(data, layout_of(data).with_options(**options))
        if not source.has("val"):
            raise UsageError(
                "The choice is made on validation data, but the data has no `val_dataloader` or "
                '"val" loader.'
            )
        return source

    @property
    def multilabel(self) -> bool | None:
        """The user's setting for ``parse_targets``: the layout's, or else the DataModule's attribute of that name."""
        if self.layout.multilabel is not None:
            return self.layout.multilabel
        setting = getattr(self.base, "multilabel", None)
        return setting if isinstance(setting, bool) else None

    def has(self, split: str) -> bool:
        """Return whether there is a hook for "train", "val" or "test"."""
        return overrides(self.base, f"{split}_dataloader")

    def prepare(self) -> None:
        """Call ``prepare_data`` once, in the processes in which Lightning would. The others do not wait here."""
        if not self._is_prepared and _prepares_here(self.base):
            self.base.prepare_data()
        self._is_prepared = True

    def set_up(self, split: str, keep_split: bool = True) -> None:
        """Call ``setup`` for a split, unless that is how the data stands.

        With ``keep_split``, data sets from an earlier ``setup`` stay if this one would draw them anew, unseeded.
        """
        stage = (
            "test" if split == "test" else "fit"
        )  # many make their validation set in `fit` alone
        if stage == self._stage:
            return
        self.prepare()
        for name in [stage] if stage == "test" or self.has("train") else ["fit", "validate"]:
            if self.training_states is not None:
                with drawing_from(self.training_states):
                    self.base.setup(name)
            elif keep_split:
                setup_keeping_split(self.base, name)
            else:
                self.base.setup(name)
        self._stage = stage
        if self.pairs:
            self.pairs.reset()

    def loader(self, split: str) -> Any:
        """Set the data up for a split, and return its first loader, or None if it has none.

        The loader is made only once, since a ``setup`` that has cleared a split might draw it anew.
        """
        if not self.has(split):
            return None
        self.set_up(split)
        if split not in self._loaders:
            loaders = getattr(self.base, f"{split}_dataloader")()
            self._loaders[split] = None if loaders is None else first_of(loaders)
        return self._loaders[split]

    def has_samples(self, split: str) -> bool:
        """Return whether the split has a loader that is not known to be empty."""
        loader = self.loader(split)
        samples = getattr(loader, "dataset", loader)
        return loader is not None and not (isinstance(samples, Sized) and len(samples) == 0)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Afterwards, put back what ``setup("test")`` replaces or clears, so that the other splits are as before."""
        stage = self._stage
        earlier = {name: value for name, value in vars(self.base).items() if value is not None}
        try:
            yield
        finally:
            vars(self.base).update(earlier)
            self._stage = stage

    def class_names(
        self, num_classes: int, model: nn.Module, *, training: Any = None, held_out: Any = None
    ) -> tuple[str, ...] | None:
        """Return the names that the user gave, or those of the DataModule, its data sets or the model.

        Args:
            num_classes: The number of classes that the model predicts.
            model: The model, whose config may name them.
            training: The training data set. By default, that of the loader, if it was made.
            held_out: The data set that is scored. By default, that of the validation loader, if it was made.

        Raises:
            UsageError: If the held-out data numbers the classes in another way.
        """
        if training is None:
            training = getattr(self._loaders.get("train"), "dataset", None)
        if held_out is None:
            held_out = getattr(self._loaders.get("val"), "dataset", None)
        if self.layout.class_names is not None:
            names.check_given_names(self.layout.class_names, held_out)
            return self.layout.class_names
        known = class_names_in(self.base, training, num_classes=num_classes)
        names.check_same_classes(known if training is None else class_names_in(training), held_out)
        if known is None and class_names_in(training) is None:
            names.check_enough_classes(held_out, num_classes)
        return (
            known
            or class_names_in(held_out, num_classes=num_classes)
            or names.configured_names(model, num_classes)
        )

    def groups(self, dataset: Any, split: str | None = None) -> list[GroupKey] | None:
        """Return the group of each sample, from ``groups=`` or the data set, unless the batches hold them."""
        values = None if self.layout.group_keys else self.column("groups", dataset, split)
        if values is None:
            return None
        try:
            keys = group_keys([values], self.layout)
            check_number(keys, len(keys))
        except UsageError as error:
            if self.layout.groups is not None:
                raise
            # Nobody asked for these.
            warnings.warn(f"The data set's `groups` are not used. {error}", stacklevel=2)
            return None
        return keys

    def units(self, dataset: Any, split: str | None = None) -> list[Hashable] | None:
        """Return the ``keep_together`` value of each sample, unless the batches hold them."""
        in_batch = self.layout.unit_key is not None
        values = None if in_batch else self.column("keep_together", dataset, split)
        return None if values is None else unit_keys(values)

    def column(self, name: str, dataset: Any, split: str | None = None) -> Any:
        """Return the "groups" or "keep_together" of a data set: the user's list, or else its own attribute."""
        given = getattr(self.layout, name)
        if given is None or not hasattr(dataset, "__len__"):
            return values_in(dataset, name)
        if not isinstance(given, Mapping):
            given = {self._split_of_size(name, len(given), dataset): given}
        split = split or self._split_of(name, dataset, given)
        if split not in given:
            return None
        if len(given[split]) != len(dataset):
            raise UsageError(
                f"`{name}` has {len(given[split])} entries, but the {split} set has "
                f"{len(dataset)} samples. Give one entry for each sample."
            )
        return given[split]

    def _split_of_size(self, option: str, size: int, dataset: Any) -> str:
        """A bare list goes to the first split of its size."""
        sizes = {split: len(found) for split, found in self._datasets(dataset).items()}
        if size not in sizes.values():
            raise UsageError(
                f"`{option}` has {size} entries, but the data sets have {sizes}. Give one entry "
                "for each sample."
            )
        return next(split for split in sizes if sizes[split] == size)

    def _split_of(self, option: str, dataset: Any, given: Mapping[str, Any]) -> str | None:
        """Return which of the given splits a data set is, by identity or else by its size."""
        datasets = self._datasets(dataset)
        same = [split for split, found in datasets.items() if found is dataset]
        alike = same or [split for split, found in datasets.items() if len(found) == len(dataset)]
        split = next((split for split in alike if split in given), None)
        if split and len(alike) > 1 and not same:
            raise UsageError(
                f"The splits {alike} have one size and are built anew for each loader, so "
                f"`{option}=` cannot tell them apart. Give each data set a `{option}` attribute, "
                "or put the values in the batch."
            )
        return split

    def _datasets(self, only: Any) -> dict[str, Any]:
        """Return the data sets that the DataModule has as it stands, or else ``only`` as the validation set."""
        datasets = {}
        for split in SPLITS:
            try:
                dataset = first_of(getattr(self.base, f"{split}_dataloader")()).dataset
                if len(dataset):
                    datasets[split] = dataset
            except Exception:  # it has no such split, or none in this stage
                continue
        return datasets or {"val": only}


def _prepares_here(data: Any) -> bool:
    """Return whether this is the first process of its node, or of all nodes if the data asks for that."""
    trainer = getattr(data, "trainer", None)
    if trainer is not None and trainer.world_size > 1:
        rank, local_rank = trainer.global_rank, trainer.local_rank
    elif distributed.is_available() and distributed.is_initialized():
        rank = distributed.get_rank()
        local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
    else:
        return True
    return (local_rank if getattr(data, "prepare_data_per_node", True) else rank) == 0


def _wrapper_part(data: Any, name: str) -> Any:
    """Return an attribute of one of our wrappers, and never the user's own attribute of that name."""
    if not isinstance(data, Wrapper):
        return None
    return vars(data).get(name) or _wrapper_part(data.base, name)
