"""Opening a stored pickle as a user would."""

import pickle
import shutil
import tempfile
from pathlib import Path

import torch

from lightning_fax._commands.upgrade import upgrade


def upgraded(path):
    """Upgrade a copy of the file, and load it with plain pickle or torch."""
    copy = Path(shutil.copy(path, tempfile.mkdtemp(dir=".")))
    upgrade(str(copy))
    if copy.suffix == ".pt":
        return torch.load(copy, weights_only=False)
    return pickle.loads(copy.read_bytes())
