"""The numbers by which a checkpoint knows an image again: one for its name, and one for its bytes."""

import hashlib
import os

from lightning_fax.recipes._image_set import Entry

_READ = 2**16  # bytes a file, so that large photos cost no more than small ones


def of_name(entry: Entry) -> int:
    return _hashed(os.fsencode(entry.name))


def of_content(entry: Entry) -> int:
    """Hash the file's size and its middle, since headers and borders repeat. A small file is hashed whole."""
    try:
        with entry.image.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _READ, 0) // 2)
            return _hashed(b"%d:" % size + file.read(_READ))
    except OSError:  # it is refused by name when it is loaded
        return of_name(entry)


def as_fraction(text: str) -> float:
    """Return a hash that is uniform in [0, 1), and the same on every machine."""
    return _hashed(text.encode()) / 2**56


def _hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())
