"""Batches from focused samples that were made in advance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_fax._data import fields
from lightning_fax._data.fields import Key
from lightning_fax._data.relay import fetch
from lightning_fax._fax import expansion
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError
from lightning_fax.focus import FocusContext

_PROBES = 8
_OTHER_WAYS = 'Use `strategy="mix"`, or carry both versions in one sample and pick the focused one with a BatchFocus.'


class Request(NamedTuple):
    indices: list[int]
    alpha: float
    seed: int


@dataclass(frozen=True)
class FocusedBatches:
    full: Any
    focused: Any
    collate: Callable[[list[Any]], Any]
    strategy: str
    input_key: Key
    target_keys: tuple[Key, ...]

    @property
    def datasets(self) -> list[Any]:
        return [self.full, self.focused]

    def __getitem__(self, request: Request) -> Any:
        context = FocusContext(
            request.alpha, draws.generator(request.seed), self.input_key, self.target_keys
        )
        return (self._mixed if self.strategy == "mix" else self._blended)(request.indices, context)

    def check(self) -> None:
        """Refuse, before training, sets that cannot be combined."""
        if self.strategy == "mix":
            return
        if len(self.full) != len(self.focused):
            raise UsageError(
                f"{self.strategy!r} needs a focused sample for each full one, but the sets hold "
                f"{len(self.focused)} and {len(self.full)} samples. {_OTHER_WAYS}"
            )
        probes = torch.linspace(0, len(self.full) - 1, _PROBES).long().tolist()
        with isolate_rng():
            for name, dataset in (("training", self.full), ("focused", self.focused)):
                if not expansion.same(fetch(dataset, probes), fetch(dataset, probes)):
                    raise UsageError(
                        f"The {name} set returns different samples for one index, as with random augmentation, so "
                        f"the pairs would not line up. {_OTHER_WAYS}"
                    )
            self[Request(probes, 0.5, 0)]

    def _mixed(self, indices: Sequence[int], context: FocusContext) -> Any:
        use_full = expansion.full_weights(
            "mix", context.alpha, len(indices), context.generator
        ).tolist()
        others = indices
        if len(self.focused) != len(self.full):
            others = torch.randint(
                len(self.focused), (len(indices),), generator=context.generator
            ).tolist()
        rows = zip(use_full, indices, others, strict=True)
        return self.collate(
            [self.full[index] if full else self.focused[other] for full, index, other in rows]
        )

    def _blended(self, indices: Sequence[int], context: FocusContext) -> Any:
        full = self.collate(fetch(self.full, indices))
        if context.alpha == 1 and self.strategy != "mirror":
            return full
        focused = self.collate(fetch(self.focused, indices))
        shared = [
            key for key in self.target_keys if fields.has(full, key) and fields.has(focused, key)
        ]
        if not all(
            expansion.same(fields.get(full, key), fields.get(focused, key)) for key in shared
        ):
            raise UsageError(
                f"{self.strategy!r} needs paired sets in the same order, but the focused and the full sample at one "
                f"index have different targets. {_OTHER_WAYS}"
            )
        return expansion.combine(full, focused, self.strategy, context)
