"""A loader whose batches are planned in the main process, and only once the epoch has begun."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_fax._util.checks import UsageError

_WORKER_SETTINGS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class Planner(Protocol):
    def __call__(self, base_batches: Iterable[list[int]], /) -> Iterator[Any]:
        """Turn the index batches of the user's sampler into requests: all that a worker needs to build a batch."""


class Builder(Protocol):
    @property
    def datasets(self) -> Sequence[Any]:
        """The user's data sets that it reads, the training loader's own first."""

    def __getitem__(self, request: Any, /) -> Any:
        """Return the collated batch. Workers get a copy of the builder, so it holds nothing that changes."""


class RelayLoader(DataLoader):
    """To Lightning, this is the user's loader: it shards the sampler and seeds the workers as it would have.

    Iteration runs through an inner loader with the same worker settings. ``__iter__`` is a generator because
    Lightning calls ``iter()``, and workers prefetch, before any training hook and before a resumed epoch is known.
    Where a batch cannot be built, ``recover`` may say, once an epoch, that the rest can now be planned anew.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        planner: Planner,
        builder: Builder,
        length: int | None,
        recover: Callable[[], bool] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dataset, **options)
        self.planner, self.builder, self.length, self.recover = planner, builder, length, recover
        self._requests = _Requests()
        self._inner: DataLoader | None = None

    def __len__(self) -> int:
        return super().__len__() if self.length is None else self.length

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        yield from self._batches(0, self.recover)

    def stop_workers(self) -> None:
        """End the persistent workers. A later epoch starts new ones, which see the data as it then is."""
        self._inner = None

    def _batches(self, first: int, recover: Callable[[], bool] | None) -> Iterator[Any]:
        if self._inner is None:
            self._inner = loader_like(self, self.builder, self._requests)
        self._requests.current = itertools.islice(
            self.planner(self.batch_sampler or ()), first, None
        )
        for done, batch in enumerate(self._inner, first):
            if isinstance(batch, UsageError):
                if recover is None or not recover():
                    raise batch
                self.stop_workers()
                yield from self._batches(done, None)
                return
            yield batch


class _Requests:
    def __init__(self) -> None:
        self.current: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.current


class _Guarded:
    """Returns a ``UsageError`` instead of raising it, so that the worker's traceback is not added to its message."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def __getitem__(self, request: Any) -> Any:
        try:
            return self.builder[request]
        except UsageError as error:
            return error


def loader_like(loader: DataLoader, builder: Builder, requests: Iterable[Any]) -> DataLoader:
    """Return a loader that builds one batch a request, with the workers of ``loader``."""
    dataset: Any = _Guarded(builder)
    settings = {
        **worker_settings(loader),
        "worker_init_fn": partial(_start_worker, loader.worker_init_fn),
    }
    return DataLoader(
        dataset, batch_size=None, sampler=requests, collate_fn=_unchanged, **settings
    )


def _start_worker(own_init: Callable[[int], None] | None, worker_id: int) -> None:
    """Show the user's code its own data set in ``get_worker_info()``, and let it prepare each one of that type."""
    info: Any = get_worker_info()
    datasets = info.dataset.builder.datasets
    for dataset in reversed(datasets):
        if type(dataset) is type(datasets[0]):
            object.__setattr__(info, "dataset", dataset)  # it is frozen
            if own_init is not None:
                own_init(worker_id)


def worker_settings(loader: DataLoader) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in (*_WORKER_SETTINGS, "generator")}


def indexable_loader(loader: Any, needed_by: str, way_out: str) -> DataLoader:
    """Return ``loader`` if its batches can be rebuilt from indices."""
    if not isinstance(loader, DataLoader):
        cause = f"`train_dataloader` returned a {type(loader).__name__}, not one DataLoader"
    elif isinstance(loader.dataset, IterableDataset):
        cause = f"{type(loader.dataset).__name__} is an IterableDataset"
    elif loader.batch_sampler is None:
        cause = "the training loader has `batch_size=None`"
    elif type(loader).__iter__ is not DataLoader.__iter__:
        cause = f"{type(loader).__name__} has an `__iter__` of its own, which would be bypassed"
    else:
        return loader
    raise UsageError(f"{needed_by} picks training samples by index, but {cause}. {way_out}")


def fetch(dataset: Any, indices: Sequence[int]) -> list[Any]:
    """Load samples as a DataLoader does."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(list(indices))
    return [dataset[index] for index in indices]


def _unchanged(batch: Any) -> Any:
    return batch
