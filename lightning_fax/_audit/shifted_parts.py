"""The parts that tell the new data from the validation data.

The audit's search for parts runs once more, with the two sources in the place of the classes.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from lightning_fax._audit.contrast import Contrast, compared_features
from lightning_fax._audit.findings import Example
from lightning_fax._audit.reading import AuditData
from lightning_fax._audit.shift_findings import Difference
from lightning_fax._audit.swaps import OutOfRows, Swaps
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass
from lightning_fax._model.collector import Batch
from lightning_fax._model.runner import Runner

_PAIRS = 400
_MOST_PARTS = 3
_EXAMPLES = 6  # of each source


@dataclass
class _SourceRunner:
    """A ``Runner`` whose model predicts class 0 for validation data, and class 1 for new data."""

    runner: Runner
    contrast: Contrast

    def __getattr__(self, name: str) -> Any:
        return getattr(self.runner, name)

    def run(self, batches: Any, **options: Any) -> Iterator[Batch]:
        for batch in self.runner.run(batches, **options):
            scores = self.contrast.scores(compared_features(batch.outputs))
            targets = Targets(OneClass(2), (scores > 0).long())
            yield replace(batch, outputs=Outputs.of(targets, torch.stack([-scores, scores], 1)))


def shifted_parts(
    data: AuditData, contrast: Contrast, max_rows: int
) -> tuple[list[Difference], list[Example]]:
    """Return the parts that make a sample pass for one from the other source, and random samples of each source."""
    pool, _ = data.pool(data.both_sources)
    if len(pool.strata.unique()) < 2:  # the sources differ in their shape
        return [], []

    examples = []
    if data.has_examples and data.inputs[0].can_show:
        for source, caption in enumerate(("validation data", "new data")):
            rows = pool.ranks.where(pool.strata == source, 1).argsort()[:_EXAMPLES]
            examples += [data.inputs[0].example(pool[row].batch, caption) for row in rows.split(1)]

    ranks: dict[Difference, float] = {}
    runner: Any = _SourceRunner(data.runner, contrast)
    # As in the search for parts, a model may need fields to agree that a swap has changed.
    with (
        runner.progress((), "Comparing parts", max_rows) as bar,
        suppress(OutOfRows, IndexError, RuntimeError),
    ):
        swaps = Swaps(runner, pool, data.batch_size, max_rows, bar.update)
        for field in data.inputs:
            for part in field.candidates(swaps, []) if field.tried else ():
                pull = swaps.pull(part.focus, swaps.pairs(_PAIRS, "pull", part.donors))
                if pull.interval[0] > part.usual_pull:
                    ranks[Difference(part.name, pull.value)] = -pull.value * part.preference
    return sorted(ranks, key=ranks.__getitem__)[:_MOST_PARTS], examples
