"""All that a checkpoint must hold of a SelMix run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_fax._data.position import Position
from lightning_fax._scoring.scores import Report
from lightning_fax._selmix.best_weights import BestWeights
from lightning_fax._selmix.rounds import Rounds
from lightning_fax._util.checks import format_version

_FORMAT_VERSION = 2


@dataclass
class RunState:
    rounds: Rounds
    seed: int = 0
    first_epoch: int = 0
    next_batch: Position = field(default_factory=Position)
    measured: bool = False  # whether a round was measured after the latest step
    weights: BestWeights = field(default_factory=BestWeights)
    result: Report | None = None  # with offsets, from the end of a fit until training goes on

    @property
    def report(self) -> Report | None:
        return self.result or self.rounds.report

    def state_dict(self) -> dict[str, Any]:
        if self.rounds.report is None:
            return {}
        return {
            "format_version": _FORMAT_VERSION,
            "seed": self.seed,
            "first_epoch": self.first_epoch,
            "next_batch": [self.next_batch.epoch, self.next_batch.batch],
            "measured": self.measured,
            "result": self.result and self.result._stored(),
            **self.weights.state_dict(),
            **self.rounds.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        format_version("SelMixFineTune", state, _FORMAT_VERSION)
        self.seed, self.first_epoch = state["seed"], state["first_epoch"]
        self.next_batch, self.measured = Position(*state["next_batch"]), state["measured"]
        self.result = (
            Report.from_dict(state["result"]) if state.get("result") else None
        )  # format 1 has none
        self.weights.load_state_dict(state)
        self.rounds.load_state_dict(state)
