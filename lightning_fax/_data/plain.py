"""The bases that ``from_loaders`` and ``from_datasets`` wrap."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset, IterableDataset

_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")


class FromLoaders(LightningDataModule):
    """A DataModule of finished loaders, in the order train, validation, test, predict. It can be pickled."""

    def __init__(self, sources: Iterable[Any]) -> None:
        super().__init__()
        for hook, source in zip(_LOADERS, sources, strict=False):
            if source is not None:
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
