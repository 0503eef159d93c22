"""Training batches for ``FaXDataModule(focused=...)``, whose focused samples were made in advance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lightning_fax._data.relay import fetch
from lightning_fax._fax import expansion
from lightning_fax._fax.checks import are_equal, targets_in
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError
from lightning_fax.focus import FocusContext
from lightning_fax.focus._focusing import Focusing

_PROBES = 8
_OTHER_WAYS = (
    'Use `strategy="mix"`, or carry both versions in one sample and pick the focused one with a '
    "BatchFocus."
)


class Request(NamedTuple):
    """All that a worker needs to build one batch."""

    indices: list[int]
    alpha: float
    seed: int


@dataclass(frozen=True)
class FocusedBatches:
    """Builds each batch from the user's training set and the focused set, in a loader's workers."""

    full: Any
    collate: Callable[[list[Any]], Any]
    focusing: Focusing

    @property
    def datasets(self) -> list[Any]:
        return [self.full, self.focusing.focused]

    def __getitem__(self, request: Request) -> Any:
        layout = self.focusing.layout
        generator = draws.generator(request.seed)
        context = FocusContext(request.alpha, generator, layout.input_key, layout.target_keys)
        if self.focusing.strategy == "mix":
            return self._mixed(request.indices, context)
        return self._paired(request.indices, context)

    def check(self) -> None:
        """Refuse, before training, sets that cannot be combined."""
        strategy = self.focusing.strategy
        if strategy == "mix":
            return
        full, focused = self.datasets
        if len(full) != len(focused):
            raise UsageError(
                f"{strategy!r} needs a focused sample for each full one, but the sets hold "
                f"{len(focused)} and {len(full)} samples. {_OTHER_WAYS}"
            )
        probes = torch.linspace(0, len(full) - 1, _PROBES).long().tolist()
        with draws.isolated():
            for name, dataset in (("training", full), ("focused", focused)):
                if not are_equal(fetch(dataset, probes), fetch(dataset, probes)):
                    raise UsageError(
                        f"The {name} set returns different samples for one index, as with random "
                        f"augmentation, so the pairs would not line up. {_OTHER_WAYS}"
                    )
            self[Request(probes, alpha=0.5, seed=0)]

    def _mixed(self, indices: list[int], context: FocusContext) -> Any:
        """Load each row from only one of the two sets. If they are not paired, draw the focused rows at random."""
        full, focused = self.datasets
        size = len(indices)
        weights = expansion.full_weights("mix", context.alpha, size, context.generator)
        others = indices
        if len(focused) != len(full):
            others = torch.randint(len(focused), (size,), generator=context.generator).tolist()
        samples = [
            full[index] if is_full else focused[other]
            for is_full, index, other in zip(weights.tolist(), indices, others, strict=True)
        ]
        return self.collate(samples)

    def _paired(self, indices: list[int], context: FocusContext) -> Any:
        """Load each row from both sets, and blend or mirror the two."""
        strategy = self.focusing.strategy
        full = self.collate(fetch(self.full, indices))
        if context.alpha == 1 and strategy != "mirror":
            return full
        focused = self.collate(fetch(self.focusing.focused, indices))
        targets = targets_in(full, context)
        for key, focused_targets in targets_in(focused, context).items():
            if key in targets and not are_equal(targets[key], focused_targets):
                raise UsageError(
                    f"{strategy!r} needs paired sets in the same order, but the focused and the "
                    f"full sample at one index have different targets. {_OTHER_WAYS}"
                )
        return expansion.combine(full, focused, strategy, context)
