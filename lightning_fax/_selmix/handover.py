"""Bringing a callback's state back from ``ddp_spawn``, which returns only the weights."""

import multiprocessing
import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer


class Handover:
    """Passes state from a spawned rank 0 back to the process that started it, through a temporary file."""

    def __init__(self) -> None:
        self._maker, self._path = (
            os.getpid(),
            Path(tempfile.gettempdir(), f"lightning-fax-{uuid.uuid4().hex}.pt"),
        )
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def __deepcopy__(self, memo: Any) -> "Handover":
        return Handover()

    def give(self, trainer: Trainer, state: dict[str, Any]) -> None:
        parent = multiprocessing.parent_process()
        if (
            trainer.is_global_zero
            and trainer.strategy.launcher
            and parent
            and parent.pid == self._maker
        ):
            self._path.touch(0o600)
            torch.save(state, self._path)

    def take(self) -> dict[str, Any] | None:
        if os.getpid() != self._maker or not self._path.exists():
            return None
        state = torch.load(self._path, map_location="cpu", weights_only=True)
        self._path.unlink()
        return state
