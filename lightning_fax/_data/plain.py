"""DataModules for users who have only loaders or data sets."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_fax._data.fields import SPLITS
from lightning_fax._util.checks import UsageError, choice
from lightning_fax._util.packages import AnyDataModule, DataModule
from lightning_fax._util.trainer import is_lightning_module, overrides

_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")


class FromLoaders(DataModule):
    """A DataModule of finished loaders, in the order train, validation, test, predict. It can be pickled.

    A LightningModule in the place of a loader stands for its own hook.
    """

    def __init__(self, sources: Iterable[Any]) -> None:
        super().__init__()
        for hook, source in zip(_LOADERS, sources, strict=False):
            if is_lightning_module(source):
                if overrides(source, hook):
                    setattr(self, hook, getattr(source, hook))
            elif source is not None:
                setattr(self, hook, partial(self._loader, source, hook == "train_dataloader"))

    def _loader(self, source: Any, train: bool) -> Any:
        return source


class FromDatasets(FromLoaders):
    """A DataModule of data sets, in the order train, validation, test, predict. It can be pickled."""

    def __init__(self, sources: Iterable[Any], batch_size: int, num_workers: int = 0) -> None:
        super().__init__(sources)
        self.batch_size, self.num_workers = batch_size, num_workers

    def _loader(self, source: Any, train: bool) -> Any:
        if isinstance(source, list | tuple) and all(isinstance(part, Dataset) for part in source):
            return [self._loader(part, train) for part in source]
        shuffle = train and not isinstance(source, IterableDataset)
        return DataLoader(
            source, batch_size=self.batch_size, shuffle=shuffle, num_workers=self.num_workers
        )


def as_datamodule(data: Any) -> Any:
    """Return the DataModule for a user's ``data``: a DataModule, a validation loader, or loaders by split."""
    if isinstance(data, AnyDataModule):
        return data
    given = data if isinstance(data, Mapping) else {"val": data}
    loaders = {choice("split", split, SPLITS): loader for split, loader in given.items()}
    for loader in loaders.values():
        if loader is not None and not _gives_batches(loader):
            raise UsageError(
                'Expected a LightningDataModule, a validation loader, or {"train": ..., "val": '
                f'..., "test": ...}} of loaders, but got a {type(loader).__name__}. For a data '
                "set, pass `DataLoader(dataset, batch_size=...)`."
            )
    return FromLoaders(loaders.get(split) for split in SPLITS)


def _gives_batches(loader: Any) -> bool:
    # Tensors, arrays and data sets can be iterated too, but give single samples.
    has_samples = isinstance(loader, Dataset | str) or hasattr(loader, "shape")
    return isinstance(loader, Iterable) and not has_samples
