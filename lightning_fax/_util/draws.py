"""Random draws that leave the global generators as they were."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng


def generator(*coordinates: int | str) -> torch.Generator:
    """Return a CPU generator that depends only on ``coordinates``, such as (seed, epoch, batch, rank, purpose)."""
    digest = hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed every global generator, since the user's code may draw from any of them, and restore them afterwards."""
    with isolate_rng(include_cuda=torch.cuda.is_initialized()):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        yield
