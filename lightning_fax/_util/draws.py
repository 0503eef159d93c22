"""Private random streams, which leave torch's global generator alone."""

import hashlib

import torch


def generator(*coordinates: int | str) -> torch.Generator:
    """Return a CPU generator that depends only on ``coordinates``, such as (seed, epoch, batch, rank, purpose)."""
    digest = hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))
