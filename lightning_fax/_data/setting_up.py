"""Setting up a DataModule again, for a model that was trained on its earlier split."""

import pickle
import random
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_fax._util.trainer import overrides

_MOST_PARTS = 100  # a longer list holds samples, not splits


def setup_keeping_split(data: Any, stage: str) -> None:
    """Call ``data.setup``, but keep the earlier data sets if it draws a new, unseeded split.

    An unseeded ``random_split`` in ``setup`` would move samples that were trained on into the held-out sets. Where
    ``setup`` replaces data sets, it runs once more. One that has its own seed then repeats itself.
    """
    earlier, start = dict(vars(data)), generator_states()
    held = {name: _datasets(value) for name, value in earlier.items()}
    data.setup(stage)
    first, states = {name: _datasets(vars(data).get(name)) for name in held}, generator_states()
    replaced = [
        name for name, old in held.items() if old and _differ(old, first[name], states != start)
    ]
    if not replaced:
        return
    data.setup(stage)
    unseeded = generator_states() != states
    if any(_differ(first[name], _datasets(vars(data).get(name)), unseeded) for name in replaced):
        vars(data).update({name: old for name, old in earlier.items() if old is not None})
        warnings.warn(
            f"{type(data).__name__}.setup makes {', '.join(replaced)} anew from unseeded random "
            "numbers, so the earlier ones were kept. `Trainer.test` will draw again, and may "
            "score samples that were trained on. Give the split its own seed, as in "
            "`random_split(..., generator=torch.Generator().manual_seed(0))`.",
            stacklevel=2,
        )


def guard_next_setup(owner: Any) -> None:
    """Make the next call of a DataModule's or a module's ``setup`` go through ``setup_keeping_split``."""
    remove_guard(owner)
    if overrides(owner, "setup"):
        vars(owner)["setup"] = partial(_guarded_setup, owner, vars(owner).get("setup"))


def remove_guard(owner: Any) -> None:
    guard: Any = getattr(owner, "setup", None)
    if isinstance(guard, partial) and guard.func is _guarded_setup:
        del vars(owner)["setup"]
        _, own_setup = guard.args
        if own_setup is not None:
            vars(owner)["setup"] = own_setup


def _guarded_setup(owner: Any, own_setup: Any, stage: str) -> None:
    remove_guard(owner)
    setup_keeping_split(owner, stage)


def generator_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _datasets(value: Any) -> list[Dataset]:
    if isinstance(value, Dataset | DataLoader):
        return [value.dataset if isinstance(value, DataLoader) else value]
    if isinstance(value, list | tuple | Mapping) and len(value) <= _MOST_PARTS:
        return [
            found
            for part in (value.values() if isinstance(value, Mapping) else value)
            for found in _datasets(part)
        ]
    return []


def _differ(old: list[Dataset], new: list[Dataset], drew: bool) -> bool:
    """Return whether ``setup`` has replaced the data sets by ones with other samples.

    Subsets are compared by their indices. Other data sets count as different if random numbers were drawn.
    """
    return any(
        not np.array_equal(a.indices, b.indices)
        if isinstance(a, Subset) and isinstance(b, Subset)
        else drew
        for a, b in zip(old, new, strict=False)
        if a is not b
    )
