"""The best round's weights, and the live ones that they replace."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Weights = dict[str, Any]


@dataclass
class BestWeights:
    """While the model shows the best round, ``live`` holds what training would go on from, if that differs."""

    best: Weights | None = None
    live: Weights | None = None
    showing: bool = False

    def keep(self, model: nn.Module) -> None:
        self.best = _snapshot(model)

    def show(self, model: nn.Module) -> None:
        if self.best is None:
            return
        if not self.showing:
            current = _snapshot(model)
            self.live, self.showing = None if _equal(current, self.best) else current, True
        model.load_state_dict(self.best, strict=False)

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


def _snapshot(model: nn.Module) -> Weights:
    return {
        name: value.detach().cpu().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        for name, value in model.state_dict().items()
    }


def _equal(left: Weights, right: Weights) -> bool:
    return all(torch.equal(value, right[name]) for name, value in left.items() if isinstance(value, Tensor))
