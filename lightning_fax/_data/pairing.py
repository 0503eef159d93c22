"""How a callback finds its wrapper, or puts one around whatever the Trainer was given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer

from lightning_fax._data.plain import FromLoaders
from lightning_fax._data.relay import RelayLoader
from lightning_fax._data.setting_up import guard_next_setup, remove_guard
from lightning_fax._data.wrapper import (
    Wrapper,
    allow_hook_warnings,
    silence_hook_warnings,
    unwrapped,
)
from lightning_fax._util.checks import UsageError
from lightning_fax._util.packages import AnyDataModule, Callback
from lightning_fax._util.trainer import callbacks_of, datamodule_of

W = TypeVar("W", bound=Wrapper)

_REPLACED = "_replaced_in_trainer"  # the attribute of a wrapper that a callback has attached


@dataclass(frozen=True)
class _Replaced:
    """What the Trainer had before a wrapper was attached.

    Attributes:
        datamodule: ``trainer.datamodule``, which may be left from an earlier run.
        sources: For each loop, the DataModule, the module or the loaders that this run was given.
    """

    datamodule: Any
    sources: list[Any]


class FineTuning(Callback):
    """A callback that goes on from a trained model, so the data must stay split as it was.

    A DataModule's ``setup`` runs before any hook of a callback. But the Trainer gives each callback the module's
    ``log`` before that, and so shows it the data in time.
    """

    @property
    def log(self) -> Any:
        """The module's ``log``, as in any callback."""
        return vars(self).get("log")

    @log.setter
    def log(self, log: Any) -> None:
        vars(self)["log"] = log
        trainer = getattr(getattr(log, "__self__", None), "trainer", None)
        if trainer is None or trainer.state.fn != "fit":
            return
        data = datamodule_of(trainer)
        if data is not None and not (isinstance(data, Wrapper) and data.fine_tunes):
            guard_next_setup(unwrapped(data))


def attach(
    callback: Callback, trainer: Trainer, kind: type[W], make: Callable[[Any], W] | None
) -> W:
    """Return the wrapper of the run that is being set up. If the user gave none, attach one until ``detach``.

    Args:
        callback: The callback, which is in its ``setup``.
        trainer: Its Trainer.
        kind: The class of the callback's wrapper.
        make: Wraps a DataModule. With None, the user must have done that.
    """
    earlier = datamodule_of(trainer)
    try:
        attach_datamodule, sources = _private_parts(trainer)
    except AttributeError as error:
        if isinstance(earlier, kind):
            return wrapper_for(callback, trainer, kind)
        raise UsageError(
            f"{kind.callback_name} cannot reach the data in this version of Lightning. Pass "
            f"`{kind.__name__}(datamodule, ...)` to `fit`."
        ) from error

    given = [source.instance for source in sources]
    # `trainer.datamodule` stays after its run, so only the loops show what this run was given.
    data = given[0] if isinstance(given[0], AnyDataModule) else None
    if isinstance(data, kind) or (isinstance(data, Wrapper) and isinstance(data.base, kind)):
        return wrapper_for(callback, trainer, kind)
    if make is None:
        raise _missing_wrapper(kind)
    if kind.fine_tunes and trainer.train_dataloader is not None:
        raise UsageError(
            f"The training loader was made before {kind.callback_name} could replace it, by a "
            "`setup` that reads `trainer.estimated_stepping_batches`. Put "
            f"{kind.callback_name} first among the callbacks, or pass "
            f"`{kind.__name__}(datamodule)` to `fit`."
        )

    module = trainer.lightning_module
    wrapper = make(FromLoaders(given) if data is None else data)
    vars(wrapper)[_REPLACED] = _Replaced(earlier, given)
    attach_datamodule(module, wrapper)
    silence_hook_warnings(wrapper)
    if kind.fine_tunes and given[0] is module:
        guard_next_setup(module)
    return wrapper_for(callback, trainer, kind)


def is_attached(data: Any) -> bool:
    """Return whether a callback has put this wrapper in place, and not the user."""
    return isinstance(data, Wrapper) and _REPLACED in vars(data)


def detach(trainer: Trainer) -> None:
    """Undo ``attach``, for every callback that has called it, and end the training loader's workers."""
    # Lightning ends only the workers that it can see. Left to the garbage collector, each of
    # the others would stall the program for five seconds.
    if isinstance(trainer.train_dataloader, RelayLoader):
        trainer.train_dataloader.stop_workers()
    while is_attached(wrapper := datamodule_of(trainer)):
        replaced = vars(wrapper).pop(_REPLACED)
        attach_datamodule, sources = _private_parts(trainer)
        data = replaced.sources[0]
        attach_datamodule(trainer.lightning_module, data if data is replaced.datamodule else None)
        for source, instance in zip(sources, replaced.sources, strict=True):
            source.instance = instance
        vars(trainer)["datamodule"] = replaced.datamodule
        allow_hook_warnings()
    # A run that failed early has not used up its guards.
    remove_guard(unwrapped(wrapper))
    remove_guard(trainer.lightning_module)


def wrapper_for(callback: Callback, trainer: Trainer, kind: type[W]) -> W:
    """Return the Trainer's DataModule, which must be the wrapper of this callback and of no second one."""
    data = datamodule_of(trainer)
    name = kind.callback_name
    if isinstance(data, Wrapper) and isinstance(data.base, kind):
        raise UsageError(
            f"{name} has no part in a fit on {data}, which uses the focus by itself. Remove it."
        )
    if not isinstance(data, kind):
        raise _missing_wrapper(kind)
    if sum(isinstance(other, type(callback)) for other in callbacks_of(trainer)) > 1:
        raise UsageError(f"The Trainer has more than one {name}. Keep one.")
    return data


def shared_seed(trainer: Trainer) -> int:
    """Return rank 0's seed, which ``seed_everything`` sets, without drawing from the global generator."""
    return trainer.strategy.broadcast(torch.initial_seed() % 2**63)


def _private_parts(trainer: Any) -> tuple[Callable[[Any, Any], None], list[Any]]:
    """Return the function that attaches a DataModule, and the data source of each loop.

    These are the only private names of Lightning that we use, as no public one can replace the loaders that were
    passed to ``fit``. They are the same from version 2.0 to 2.6.
    """
    fit = trainer.fit_loop
    # These are in the order of `FromLoaders`.
    loops = fit, fit.epoch_loop.val_loop, trainer.test_loop, trainer.predict_loop
    sources = [loop._data_source for loop in (*loops, trainer.validate_loop)]
    return trainer._data_connector.attach_datamodule, sources


def _missing_wrapper(kind: type[Wrapper]) -> UsageError:
    return UsageError(
        f"{kind.callback_name} needs its wrapper, or a `focus=` of its own. Give it one, or pass "
        f"`{kind.__name__}(datamodule, ...)` to `fit`."
    )
