"""Lightning installs itself twice, as ``lightning.pytorch`` and as ``pytorch_lightning``, with unrelated classes.

Our base classes inherit from both, and our type checks take both. The two may be of different versions.
"""

import importlib
import logging
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import lightning.pytorch as unified
from lightning_utilities.core import rank_zero

# The package that is imported last logs for both, which must not change because of our import.
_log = rank_zero.log
import pytorch_lightning as standalone  # noqa: E402

rank_zero.log = _log
# Users of either package silence it by its own name.
_log.addFilter(lambda record: logging.getLogger("pytorch_lightning").isEnabledFor(record.levelno))

T = TypeVar("T")

AnyDataModule = unified.LightningDataModule | standalone.LightningDataModule

if TYPE_CHECKING:
    # A type checker would hold each hook to the signatures of both packages.
    Callback = unified.Callback
    Checkpoint = unified.callbacks.Checkpoint
    DataModule = unified.LightningDataModule
else:

    class Callback(unified.Callback, standalone.Callback):
        """A callback for the Trainer of either package."""

    class Checkpoint(Callback, unified.callbacks.Checkpoint, standalone.callbacks.Checkpoint):
        """A callback that the Trainer of either package treats as a checkpoint callback."""

    class DataModule(unified.LightningDataModule, standalone.LightningDataModule):
        """A DataModule for the Trainer of either package."""


def both(kind: type[T]) -> tuple[type[T], ...]:
    """Return a class of ``lightning``, and its namesake in ``pytorch_lightning`` if that version has one."""
    namesake = _namesake(kind)  # type: ignore[arg-type]
    return (kind,) if namesake is None else (kind, namesake)


def like(owner: Any, kind: type[T]) -> type[T]:
    """Return ``kind`` from the package that ``owner``, such as a Trainer or a module, is built on."""
    packages = {parent.__module__.partition(".")[0] for parent in type(owner).__mro__}
    is_standalone = "pytorch_lightning" in packages and "lightning" not in packages
    return both(kind)[-1] if is_standalone else kind


@cache
def _namesake(kind: type) -> Any:
    module = kind.__module__.replace("lightning.pytorch", "pytorch_lightning")
    module = module.replace("lightning.fabric", "lightning_fabric")
    try:
        return getattr(importlib.import_module(module), kind.__name__, None)
    except ImportError:
        return None
