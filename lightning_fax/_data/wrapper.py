"""What both wrappers share: they stand in for the user's DataModule in everything that they do not change."""

import warnings
from typing import Any, ClassVar, Self

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import Dataset

from lightning_fax._data.fields import Layout, drop, has
from lightning_fax._data.plain import FromDatasets, FromLoaders
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import callbacks_of, datamodule_of

_HOOK = "on_after_batch_transfer"


def _forwarded(name: str) -> Any:
    """Hand out the base's own attribute, so Lightning sees a hook as overridden only where the base overrides it."""
    return property(lambda self: getattr(self.base, name))


class Wrapper(LightningDataModule):
    """The base class of the DataModules that wrap a user's DataModule.

    Subclasses set their own attributes first and call ``__init__`` last. Later attributes go to the base. The package
    reads ``batch_layout`` and one named part of each subclass, so few of the base's names are hidden.
    """

    base: LightningDataModule
    batch_layout: Layout
    callback_name: ClassVar[str]
    may_nest: ClassVar[bool] = False

    val_dataloader = _forwarded("val_dataloader")
    test_dataloader = _forwarded("test_dataloader")
    predict_dataloader = _forwarded("predict_dataloader")
    prepare_data = _forwarded("prepare_data")
    teardown = _forwarded("teardown")
    on_exception = _forwarded("on_exception")
    on_before_batch_transfer = _forwarded("on_before_batch_transfer")
    transfer_batch_to_device = _forwarded("transfer_batch_to_device")
    on_after_batch_transfer = _forwarded("on_after_batch_transfer")
    state_dict = _forwarded("state_dict")
    load_state_dict = _forwarded("load_state_dict")
    hparams = _forwarded("hparams")
    hparams_initial = _forwarded("hparams_initial")
    name = _forwarded("name")

    def __init__(self, base: LightningDataModule) -> None:
        # LightningDataModule.__init__ is left out: the flags that it sets must be read from the base.
        name = type(self).__name__
        if isinstance(base, Wrapper) and (
            base.callback_name == self.callback_name or not self.may_nest
        ):
            raise UsageError(
                f"{name} cannot wrap a {type(base).__name__}. The methods go one after the "
                "other: train with FaXDataModule(data), then fine-tune with "
                "SelMixDataModule(FaXDataModule(data))."
            )
        refuse_old_namespace(base)
        if not isinstance(base, LightningDataModule):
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
        """Wrap data sets, as ``LightningDataModule.from_datasets`` does. ``options`` are the wrapper's own."""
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
        """Wrap loaders that are already built. ``options`` are the wrapper's own."""
        return cls(FromLoaders((train_loader, val_loader, test_loader, predict_loader)), **options)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer is not None:
            callbacks = callbacks_of(trainer)
            if stage == "fit" == trainer.state.fn:
                self._require_callback(callbacks)
            if not any(isinstance(callback, _BaseState) for callback in callbacks):
                callbacks.insert(0, _BaseState())
        self._setup_base(stage)
        if (
            self._module_owns_hook()
        ):  # Lightning would say that we shadow the module's hook, which we call
            warnings.filterwarnings("ignore", message=f"You have overridden `{_HOOK}` in both")

    def _as_user_leaves_it(self, batch: Any, dataloader_idx: int) -> Any:
        owner: Any = (
            self.trainer.lightning_module
            if self.trainer and self._module_owns_hook()
            else unwrapped(self)
        )
        return owner.on_after_batch_transfer(batch, dataloader_idx)

    def _module_owns_hook(self) -> bool:
        module = self.trainer.lightning_module if self.trainer else None
        return (
            is_overridden(_HOOK, self)
            and is_overridden(_HOOK, module)
            and not is_overridden(_HOOK, unwrapped(self))
        )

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
        if not any(
            kind.__name__ == self.callback_name
            for callback in callbacks
            for kind in type(callback).__mro__
        ):
            raise UsageError(
                f"{type(self).__name__} needs its callback in `fit`. Add it, `Trainer(callbacks="
                f"[{self.callback_name}()])`, or fit on the unwrapped DataModule."
            )

    def __getattr__(self, name: str) -> Any:
        if name == "base" or name.startswith(
            "__"
        ):  # copy and pickle probe an instance that has no base yet
            raise AttributeError(name)
        return getattr(self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "base" not in vars(self) or name in vars(self):
            vars(self)[name] = value
        else:
            if name == "trainer":
                refuse_old_namespace(value)
            setattr(self.base, name, value)

    def __str__(self) -> str:
        return f"{type(self).__name__}({type(self.base).__name__})"


class _BaseState(Callback):
    """Stores a wrapped DataModule's state under its own class name, where Lightning would use the wrapper's."""

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        data = datamodule_of(trainer)
        if isinstance(data, Wrapper) and type(data).__qualname__ in checkpoint:
            checkpoint[type(unwrapped(data)).__qualname__] = checkpoint.pop(
                type(data).__qualname__
            )

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        data = datamodule_of(trainer)
        if isinstance(data, Wrapper) and type(unwrapped(data)).__qualname__ in checkpoint:
            data.base.load_state_dict(checkpoint[type(unwrapped(data)).__qualname__])


def unwrapped(data: Any) -> Any:
    """Return the user's own DataModule."""
    return unwrapped(data.base) if isinstance(data, Wrapper) else data


def layout_of(data: Any) -> Layout:
    return data.batch_layout if isinstance(data, Wrapper) else Layout()


def refuse_old_namespace(value: Any) -> None:
    if any(kind.__module__.startswith("pytorch_lightning.") for kind in type(value).__mro__):
        raise UsageError(
            f"{type(value).__name__} is built on `pytorch_lightning`, and lightning_fax on "
            "`lightning.pytorch`. The two cannot be mixed: replace `import pytorch_lightning` "
            "with `import lightning.pytorch` in your code."
        )


def _repair_hparams(base: LightningDataModule) -> None:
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
