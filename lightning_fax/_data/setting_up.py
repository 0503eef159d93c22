"""Setting up a DataModule for a model that was trained on its earlier split, and seeing when that split moves."""

import pickle
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_fax._data import loaders
from lightning_fax._data.sketches import sketch
from lightning_fax._util import draws
from lightning_fax._util.trainer import first_of, overrides

_MOST_PARTS = 100  # a longer list holds samples, not splits
_PROBED = 16  # samples by which two splits are told apart
_UNSEEDED = "_lightning_fax_unseeded"  # the attribute with the splits that each `setup` draws anew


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
        is_new = not any(held.values())
        if states != start or (is_new and _draws_subsets(data)):
            check_split(data, stage, earlier)
        return
    made = dict(vars(data))
    data.setup(stage)
    if all(vars(data).get(name) is made.get(name) for name in replaced):  # it runs only once
        check_split(data, stage, earlier)
        return
    unseeded = generator_states() != states
    moves = any(
        _differ(first[name], _datasets(vars(data).get(name)), unseeded) for name in replaced
    )
    if moves:
        vars(data).update({name: old for name, old in earlier.items() if old is not None})
        warnings.warn(
            f"{type(data).__name__}.setup makes {', '.join(replaced)} anew from unseeded random "
            "numbers, so the earlier ones were kept. `Trainer.test` will draw again, and may "
            "score samples that were trained on. Give the split its own seed, as in "
            "`random_split(..., generator=torch.Generator().manual_seed(0))`.",
            stacklevel=2,
        )
    _note(data, stage, moves)


def check_split(data: Any, stage: str, earlier: Mapping[str, Any]) -> None:
    """Call ``setup`` once more with other random numbers, note whether it draws another split, and undo the call.

    Args:
        data: A DataModule that has been set up for ``stage``.
        stage: The stage.
        earlier: Its attributes before that, so that a ``setup`` which runs only once does run again.
    """
    if isinstance(data, torch.nn.Module):  # its `setup` may build layers
        return
    first = _first_samples(data, stage)
    if first is None or first != _first_samples(data, stage):
        return
    present = dict(vars(data))
    second = None
    # A `setup` that cannot run twice shows nothing.
    with suppress(Exception), draws.seeded(1), warnings.catch_warnings(action="ignore"):
        _set_attributes(data, earlier)
        data.setup(stage)
        second = _first_samples(data, stage)
    _set_attributes(data, present)
    _note(data, stage, second is not None and second != first)


def is_unseeded(data: Any, split: str | None) -> bool:
    """Return whether the data was seen to draw this split anew. What moves the validation set moves all."""
    moving = getattr(data, "__dict__", {}).get(_UNSEEDED, ())
    return "val" in moving or (split != "val" and "test" in moving)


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


@contextmanager
def drawing_from(states: bytes) -> Iterator[None]:
    """Give the global generators the ``generator_states`` of an earlier time, and restore them afterwards."""
    of_torch, of_numpy, of_python = pickle.loads(states)
    with draws.isolated():
        torch.set_rng_state(torch.from_numpy(of_torch))
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        yield


def _note(data: Any, stage: str, moves: bool) -> None:
    split = _split_of(stage)
    moving = set(vars(data).pop(_UNSEEDED, ())) - {split}
    if moves:
        moving.add(split)
    if moving:
        vars(data)[_UNSEEDED] = sorted(moving)


def _split_of(stage: str) -> str:
    return "test" if stage == "test" else "val"


def _set_attributes(data: Any, attributes: Mapping[str, Any]) -> None:
    vars(data).clear()
    vars(data).update(attributes)


def _draws_subsets(data: Any) -> bool:
    """Return whether the data may have drawn a split with a generator of its own, and does not store it."""
    datasets = [dataset for value in vars(data).values() for dataset in _datasets(value)]
    has_subsets = any(isinstance(dataset, Subset) for dataset in datasets)
    return has_subsets and not overrides(data, "state_dict")


def _first_samples(data: Any, stage: str) -> list[int] | None:
    """Return hashes of some held-out samples, or None if the data has none that can be read by index."""
    with suppress(Exception), draws.seeded(0):
        loader = first_of(getattr(data, f"{_split_of(stage)}_dataloader")())
        places = loaders.reachable_indices(loader)
        assert places is not None
        spread = places[:: 1 + len(places) // _PROBED].tolist()
        found = sketch(loaders.PlainBatches(loader.dataset, loader.collate_fn)[spread])
        return None if found is None else found.flatten().tolist()
    return None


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
