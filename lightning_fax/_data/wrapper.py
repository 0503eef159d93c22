"""What both wrappers share: they stand in for the user's DataModule in everything that they do not change."""

import warnings
from typing import Any, ClassVar, Self

from lightning.pytorch import Callback, LightningDataModule
from torch.utils.data import Dataset

from lightning_fax._data.fields import Layout, drop, has
from lightning_fax._data.plain import FromDatasets, FromLoaders
from lightning_fax._util.checks import UsageError
from lightning_fax._util.packages import AnyDataModule, DataModule, like
from lightning_fax._util.trainer import callbacks_of, overrides

_HOOK = "on_after_batch_transfer"
_HOOK_WARNINGS = f"You have overridden (`{_HOOK}` in both|.* but have passed in)"


def _forwarded(name: str) -> Any:
    return property(lambda self: getattr(self.base, name))


def _users_hook(name: str) -> Any:
    """Hand out the user's own hook, or else the one that the Trainer's package takes for not overridden."""

    def hook(self: "Wrapper") -> Any:
        data = unwrapped(self)
        if overrides(data, name):
            return getattr(data, name)
        return getattr(like(data.trainer, LightningDataModule), name).__get__(data)

    return property(hook)


class Wrapper(DataModule):
    """The base class of the DataModules that wrap a user's DataModule.

    Subclasses set their own attributes first and call ``__init__`` last. Later attributes go to the base. The package
    reads ``batch_layout`` and one named part of each subclass, so few of the base's names are hidden.

    Attributes:
        fine_tunes: Whether it serves a trained model. It then makes its own training loader, keeps an earlier split,
            and may wrap the wrapper that the model was trained with.
    """

    base: Any
    batch_layout: Layout
    callback_name: ClassVar[str]
    fine_tunes: ClassVar[bool] = False

    val_dataloader = _users_hook("val_dataloader")
    test_dataloader = _users_hook("test_dataloader")
    predict_dataloader = _users_hook("predict_dataloader")
    prepare_data = _users_hook("prepare_data")
    on_before_batch_transfer = _users_hook("on_before_batch_transfer")
    transfer_batch_to_device = _users_hook("transfer_batch_to_device")
    on_after_batch_transfer = _users_hook("on_after_batch_transfer")
    state_dict = _forwarded("state_dict")
    load_state_dict = _forwarded("load_state_dict")
    hparams = _forwarded("hparams")
    hparams_initial = _forwarded("hparams_initial")
    name = _forwarded("name")

    def __init__(self, base: AnyDataModule) -> None:
        # LightningDataModule.__init__ is left out: the flags that it sets must be read from the base.
        name = type(self).__name__
        if isinstance(base, Wrapper) and (
            base.callback_name == self.callback_name or not self.fine_tunes
        ):
            raise UsageError(
                f"{name} cannot wrap a {type(base).__name__}. The methods go one after the "
                "other: train with AlphaScheduler, then fine-tune with SelMixFineTune in a "
                "second fit."
            )
        if not isinstance(base, AnyDataModule):
            raise UsageError(
                f"{name} wraps a LightningDataModule, but got {type(base).__name__}. "
                f"For data sets or loaders, use `{name}.from_datasets` or `{name}.from_loaders`."
            )
        _repair_hparams(base)
        self.base = base

    @classmethod
    def from_datasets(  # type: ignore[override]
        cls,
        train_dataset: Dataset | None = None,
        val_dataset: Dataset | None = None,
        test_dataset: Dataset | None = None,
        predict_dataset: Dataset | None = None,
        batch_size: int = 1,
        num_workers: int = 0,
        **options: Any,
    ) -> Self:
        """Return the wrapper around data sets, for code that has no DataModule.

        Args:
            train_dataset: The training samples. They are shuffled, unless they are a stream.
            val_dataset: The validation samples.
            test_dataset: The test samples.
            predict_dataset: The samples for ``Trainer.predict``.
            batch_size: The batch size of every loader.
            num_workers: The number of processes of every loader.
            options: The wrapper's own arguments.
        """
        base = FromDatasets(
            (train_dataset, val_dataset, test_dataset, predict_dataset), batch_size, num_workers
        )
        return cls(base, **options)

    @classmethod
    def from_loaders(
        cls,
        train_loader: Any = None,
        val_loader: Any = None,
        test_loader: Any = None,
        predict_loader: Any = None,
        **options: Any,
    ) -> Self:
        """Return the wrapper around loaders that are already built.

        Args:
            train_loader: The training batches.
            val_loader: The validation batches.
            test_loader: The test batches.
            predict_loader: The batches for ``Trainer.predict``.
            options: The wrapper's own arguments.
        """
        return cls(FromLoaders((train_loader, val_loader, test_loader, predict_loader)), **options)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer is not None and stage == "fit" == trainer.state.fn:
            self._require_callback(callbacks_of(trainer))
        self._setup_base(stage)
        if trainer is not None and trainer.state.status == "running":
            silence_hook_warnings(self)

    def teardown(self, stage: str) -> None:
        allow_hook_warnings()
        self.base.teardown(stage)

    def on_exception(self, exception: BaseException) -> None:
        allow_hook_warnings()
        self.base.on_exception(exception)

    def _as_user_leaves_it(self, batch: Any, dataloader_idx: int) -> Any:
        owner: Any = unwrapped(self)
        module = self.trainer.lightning_module if self.trainer else None
        if not overrides(owner, _HOOK) and overrides(module, _HOOK):
            owner = module
        return owner.on_after_batch_transfer(batch, dataloader_idx)

    def _without_dropped(self, batch: Any) -> Any:
        layout, trainer = self.batch_layout, self.trainer
        if (
            trainer is not None and trainer.predicting
        ):  # such batches may have no targets, and a mask in their place
            return drop(batch, [key for key in layout.drop_keys if has(batch, key)])
        return layout.dropped(batch, strict=trainer is not None and trainer.training)

    def _setup_base(self, stage: str) -> None:
        self.base.setup(stage)

    def _require_callback(self, callbacks: list[Callback]) -> None:
        names = {kind.__name__ for callback in callbacks for kind in type(callback).__mro__}
        # A callback that fine-tunes puts its own wrapper around this one.
        if not names & {self.callback_name, "FineTuning"}:
            raise UsageError(
                f"{type(self).__name__} needs its callback in `fit`. Add it, `Trainer(callbacks="
                f"[{self.callback_name}()])`, or fit on the unwrapped DataModule."
            )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The user's own class, so that ``isinstance`` holds for it, and Lightning stores the state under its name."""
        return vars(self)["base"].__class__ if "base" in vars(self) else type(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # By default, copy and pickle would go by `__class__`.
        return object.__new__, (type(self),), vars(self)

    def __getattr__(self, name: str) -> Any:
        # Copy and pickle probe an instance that has no base yet.
        if name == "base" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "base" not in vars(self) or name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.base, name, value)

    def __str__(self) -> str:
        return f"{type(self).__name__}({type(self.base).__name__})"


def unwrapped(data: Any) -> Any:
    """Return the user's own DataModule."""
    return unwrapped(data.base) if isinstance(data, Wrapper) else data


def layout_of(data: Any) -> Layout:
    return data.batch_layout if isinstance(data, Wrapper) else Layout()


def silence_hook_warnings(wrapper: Wrapper) -> None:
    """For this run, keep Lightning from warning of a clash with the module's transfer hooks that only we cause."""
    data = unwrapped(wrapper)
    calls_modules_hook = overrides(wrapper, _HOOK) and not overrides(data, _HOOK)
    if calls_modules_hook or isinstance(data, FromLoaders):
        warnings.filterwarnings("ignore", _HOOK_WARNINGS)


def allow_hook_warnings() -> None:
    filters: Any = warnings.filters
    filters[:] = [one for one in filters if getattr(one[1], "pattern", None) != _HOOK_WARNINGS]


def _repair_hparams(base: AnyDataModule) -> None:
    """Restore a nested DataModule's hyperparameters, which a stock LightningCLI replaces by the wrapper's."""
    given = base.hparams.get("base")
    if isinstance(given, dict) and "class_path" in given and "_class_path" in base.hparams:
        base.hparams.clear()
        own = {
            "_class_path": given["class_path"],
            **given.get("init_args", {}),
            **given.get("dict_kwargs", {}),
        }
        base.save_hyperparameters(own)
