"""Setting up a DataModule again, for a model that was trained on its earlier split."""

import pickle
import random
import warnings
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset, Subset


def setup_keeping_split(data: LightningDataModule, stage: str) -> None:
    """An unseeded ``random_split`` in ``setup`` would move samples that were trained on into the held-out sets."""
    before, generators = dict(vars(data)), _generator_states()
    data.setup(stage)
    if _generator_states() == generators:
        return
    if redrawn := [name for name, old in before.items() if _is_redrawn(old, vars(data).get(name))]:
        vars(data).update({name: old for name, old in before.items() if old is not None})
        warnings.warn(
            f"{type(data).__name__}.setup makes {', '.join(redrawn)} anew from unseeded random numbers, so the earlier "
            "ones were kept. `Trainer.test` will draw again, and may score samples that were trained on. Give the "
            "split its own seed, as in `random_split(..., generator=torch.Generator().manual_seed(0))`.",
            stacklevel=2,
        )


def _generator_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _is_redrawn(old: Any, new: Any) -> bool:
    if isinstance(old, Subset) and isinstance(new, Subset):
        return not np.array_equal(old.indices, new.indices)
    return isinstance(old, Dataset | DataLoader) and new is not old
