"""Random draws that leave the global generators as they were."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


def generator(*coordinates: int | str) -> torch.Generator:
    """Return a CPU generator that depends only on ``coordinates``, such as (seed, epoch, batch, rank, purpose)."""
    digest = hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


@contextmanager
def isolated() -> Iterator[None]:
    """Restore every global generator afterwards.

    Unlike Lightning's ``isolate_rng``, it does so after an exception too, and it never initialises CUDA.
    """
    with ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        restoring.callback(np.random.set_state, np.random.get_state())
        restoring.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            restoring.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        elif torch.cuda.is_available():
            # Nothing was drawn there yet, so its state is the seed that all devices were given.
            restoring.callback(torch.cuda.manual_seed_all, torch.initial_seed())
        if torch.backends.mps.is_available():
            restoring.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed every global generator, since the user's code may draw from any of them, and restore them afterwards."""
    with isolated():
        random.seed(seed)
        np.random.seed(seed % 2**32)
        # `torch.manual_seed` would do the rest, but is slow where a kind of device is missing.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(seed)  # it waits until CUDA is initialised
        if torch.backends.mps.is_available():
            torch.mps.manual_seed(seed)
        yield
