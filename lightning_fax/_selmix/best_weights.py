"""The best round's weights, and the live ones that they replace."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Weights = dict[str, Any]


@dataclass
class BestWeights:
    """While the model shows its result, ``live`` holds what training would go on from, if that differs.

    ``start`` is round 0, a candidate for offsets. ``final`` has the offsets, and stands in for ``best`` once it is set.
    """

    best: Weights | None = None
    live: Weights | None = None
    start: Weights | None = None
    final: Weights | None = None
    showing: bool = False

    def keep(self, model: nn.Module) -> None:
        self.best = snapshot(model)
        if self.start:  # what has not changed is held once
            self.start = {
                n: self.best[n] if _same(v, self.best[n]) else v for n, v in self.start.items()
            }

    def show(self, model: nn.Module) -> None:
        if (result := self.final or self.best) is None:
            return
        if not self.showing:
            current = snapshot(model)
            self.live, self.showing = (
                None if all(_same(v, result[n]) for n, v in current.items()) else current,
                True,
            )
        model.load_state_dict(result, strict=False)

    def state_dict(self) -> dict[str, Any]:
        """Round 0 and the result are stored as their differences from the best round."""
        best, others = self.best or {}, {"start_weights": self.start, "final_weights": self.final}
        differences = {
            k: w and {n: v for n, v in w.items() if not _same(v, best[n])}
            for k, w in others.items()
        }
        return {"best_weights": self.best, "live_weights": self.live, **differences}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best, self.live = state["best_weights"], state["live_weights"]
        stored = (
            state.get(key) for key in ("start_weights", "final_weights")
        )  # format 1 has neither
        self.start, self.final = (
            None if part is None else {**state["best_weights"], **part} for part in stored
        )

    def go_on(self, model: nn.Module) -> None:
        if self.live is not None:
            model.load_state_dict(self.live, strict=False)
        self.live, self.showing = None, False

    @contextmanager
    def shown(self, model: nn.Module) -> Iterator[None]:
        was_showing = self.showing
        self.show(model)
        try:
            yield
        finally:
            if not was_showing:
                self.go_on(model)


def snapshot(model: nn.Module) -> Weights:
    return {
        name: value.detach().cpu().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        for name, value in model.state_dict().items()
    }


def _same(left: Any, right: Any) -> bool:
    return left is right or not isinstance(left, Tensor) or torch.equal(left.cpu(), right.cpu())
