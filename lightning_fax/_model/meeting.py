"""Finding out whether all ranks have made a call, without a collective, which would hang if they have not."""

import time
import traceback
import warnings
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from torch import distributed, nn

from lightning_fax._model.record import fingerprint

WAIT = 15.0  # seconds; ranks that are further apart each work alone, which is only slower
_PACKAGES = str(Path(__file__).parent.parent), str(Path(torch.__file__).parent)


def all_ranks_came(trainer: Trainer, model: nn.Module) -> bool:
    """Wait a little for the Trainer's other processes. All that meet here get the same answer.

    Ranks meet only if they come from the same line of the user's code with the same weights. Otherwise one that
    calls alone could take the others' next call for its own.
    """
    if trainer.world_size == 1 or not distributed.is_initialized():
        return False
    try:
        met = _meet(f"lightning_fax/{_users_line()}/{fingerprint(model)}", trainer.world_size)
    except distributed.DistError:  # the process that held the store has ended
        met = False
    if not met:
        warnings.warn(
            f"Not all of the Trainer's processes made this call on this model within {WAIT:g} "
            f"seconds, so rank {trainer.global_rank} works alone, on what its own loaders give. "
            "To start at once, leave `trainer` out.",
            stacklevel=2,
        )
    return met


def _meet(place: str, world_size: int) -> bool:
    assert distributed.group.WORLD is not None
    store = distributed.group.WORLD.get_group_store()
    # The store numbers the meetings, since a rank does not know how many it has missed.
    number = store.compare_set(place, "", "0").decode()
    outcome = f"{place}/{number}/outcome"
    is_last = store.add(f"{place}/{number}/arrived", 1) == world_size
    deadline = time.monotonic() + WAIT
    while not is_last and not store.check([outcome]) and time.monotonic() < deadline:
        time.sleep(0.01)
    # The first to write decides for all.
    decided = store.compare_set(outcome, "", "all" if is_last else "some")
    store.compare_set(place, number, str(int(number) + 1))
    return decided == b"all"


def _users_line() -> str:
    frames = [frame for frame in traceback.extract_stack() if _is_users(Path(frame.filename))]
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""


def _is_users(file: Path) -> bool:
    return not any(map(file.is_relative_to, _PACKAGES))
