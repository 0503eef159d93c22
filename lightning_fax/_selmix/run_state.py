"""All that a checkpoint must hold of the callback's run, and how that state leaves a spawned process."""

import copy
import multiprocessing
import os
import tempfile
import uuid
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_fax._data.held_out import HeldOut
from lightning_fax._data.position import Position
from lightning_fax._scoring.report import Report
from lightning_fax._scoring.unconfirmed import report_with_held_out
from lightning_fax._selmix.rounds import Rounds
from lightning_fax._stored import migrated, stamped

Weights = dict[str, Any]


@dataclass
class KeptWeights:
    """Copies of the model's weights, on the host.

    Attributes:
        start: Round 0, which is a candidate for offsets. A run that resumes from a checkpoint without it tries
            offsets only for its best and last rounds.
        best: The best round so far.
        final: The result with its offsets, once the run has one.
        live: What training would go on from, if the model holds other weights.
        restored: Whether the model holds the result.
    """

    start: Weights | None = None
    best: Weights | None = None
    final: Weights | None = None
    live: Weights | None = None
    restored: bool = False

    def keep_as_best(self, model: nn.Module) -> None:
        self.best = snapshot(model)
        if self.start:  # what has not changed is held only once
            self.start = self.best | _differences(self.start, self.best)

    def restore(self, model: nn.Module) -> None:
        """Put the result into the model, and keep what it replaces."""
        result = self.final or self.best
        if result is None:
            return
        if not self.restored:
            current = snapshot(model)
            self.live = current if _differences(current, result) else None
            self.restored = True
        model.load_state_dict(result, strict=False)

    def resume(self, model: nn.Module) -> None:
        """Put back what ``restore`` replaced."""
        if self.live is not None:
            model.load_state_dict(self.live, strict=False)
        self.live = None
        self.restored = False

    def state_dict(self) -> dict[str, Any]:
        """Return the weights. Round 0 and the result are stored as their differences from the best round."""
        best = self.best or {}
        return {
            "best_weights": self.best,
            "live_weights": self.live,
            "start_weights": self.start and _differences(self.start, best),
            "final_weights": self.final and _differences(self.final, best),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best = state["best_weights"]
        self.live = state["live_weights"]
        start = state["start_weights"]
        final = state["final_weights"]
        self.start = None if start is None else self.best | start
        self.final = None if final is None else self.best | final


@dataclass
class RunState:
    """The state of the callback's run.

    Attributes:
        rounds: The rounds so far.
        seed: The seed of every draw.
        first_epoch: The Trainer's epoch when the run began.
        next_batch: Where training goes on.
        measured: Whether a round was measured after the latest step.
        weights: The weights that may become the result.
        result: The report with offsets, from the end of a fit until training goes on.
        best_model_path: The result's checkpoint. It is not stored, as a resumed run writes its own.
        held_out: The validation rows that the model had learned from before this run.
        earlier_tunings: How many of the tunings in the model's record came before this run.
    """

    rounds: Rounds
    seed: int = 0
    first_epoch: int = 0
    next_batch: Position = field(default_factory=Position)
    measured: bool = False
    weights: KeptWeights = field(default_factory=KeptWeights)
    result: Report | None = None
    best_model_path: str = ""
    held_out: HeldOut = field(default_factory=HeldOut)
    earlier_tunings: int = 0

    @property
    def report(self) -> Report | None:
        report = self.result or self.rounds.report
        return report and report_with_held_out(report, self.held_out)

    def state_dict(self) -> dict[str, Any]:
        if self.rounds.report is None:
            return {}
        state = {
            "seed": self.seed,
            "first_epoch": self.first_epoch,
            "next_batch": [self.next_batch.epoch, self.next_batch.batch],
            "measured": self.measured,
            "result": self.result and self.result.__getstate__(),
            "held_out": self.held_out.to_dict(),
            "earlier_tunings": self.earlier_tunings,
        }
        return stamped(state | self.weights.state_dict() | self.rounds.state_dict())

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        state = migrated("SelMixFineTune", stored)
        self.seed = state["seed"]
        self.first_epoch = state["first_epoch"]
        self.next_batch = Position(*state["next_batch"])
        self.measured = state["measured"]
        self.result = state["result"] and Report.from_dict(state["result"])
        self.held_out = HeldOut(**state["held_out"])
        self.earlier_tunings = state["earlier_tunings"]
        self.weights.load_state_dict(state)
        self.rounds.load_state_dict(state)


class Handover:
    """Passes state from rank 0 of ``ddp_spawn`` to the process that started it, which gets only the weights back."""

    def __init__(self) -> None:
        self._maker = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"lightning-fax-{uuid.uuid4().hex}.pt")
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def __deepcopy__(self, memo: Any) -> "Handover":
        return Handover()

    def give(self, trainer: Trainer, state: dict[str, Any]) -> None:
        parent = multiprocessing.parent_process()
        was_spawned = trainer.strategy.launcher and parent and parent.pid == self._maker
        if was_spawned and trainer.is_global_zero:
            self._path.touch(0o600)
            torch.save(state, self._path)

    def take(self) -> dict[str, Any] | None:
        if os.getpid() != self._maker or not self._path.exists():
            return None
        state = torch.load(self._path, map_location="cpu", weights_only=True)
        self._path.unlink()
        return state


def snapshot(model: nn.Module) -> Weights:
    """Return a copy of the model's state on the host."""
    return {
        name: value.detach().cpu().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        for name, value in model.state_dict().items()
    }


def _differences(weights: Weights, others: Weights) -> Weights:
    """Return the tensors of ``weights`` that differ from their namesakes in ``others``."""
    return {
        name: value
        for name, value in weights.items()
        if isinstance(value, Tensor)
        and value is not others[name]
        and not torch.equal(value.cpu(), others[name].cpu())
    }
