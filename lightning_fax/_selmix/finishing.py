"""The offsets that end a SelMix run. Sampling turns the decision boundary, and one number a class then places it."""

import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_fax._compare.offsets import useful_offsets
from lightning_fax._data.splits import Split
from lightning_fax._scoring.ordering import rank_key, rank_key_of
from lightning_fax._scoring.scores import Report, score_rows
from lightning_fax.objectives import Objective

NO_BIAS = "No offsets were tried, as the head has no bias to add them to."


def with_offsets(
    objective: Objective,
    report: Report,
    candidates: Iterable[tuple[int, Split]],
    only_floors: bool = False,
) -> Report:
    """Return the report with the best candidate as its result, if that beats the best round without offsets.

    A candidate's value counts as it is on rows that the search for its offsets did not see.

    Args:
        objective: The bound objective.
        report: The rounds, without offsets.
        candidates: A round's number, and the validation rows with its logits.
        only_floors: As in ``useful_offsets``.
    """
    to_beat, num_groups = rank_key(report.best), len(report.best._disjoint_names or ()) or 1
    picked = objective._knowing(
        picked=True
    )  # so that several bounds with a confidence hold together
    recall_before = report.start.recall.maximum(report.best.recall)
    for number, split in candidates:
        offsets, optimism = useful_offsets(picked, split, recall_before, only_floors=only_floors)
        if offsets.any():
            assert split.logits is not None
            predicted = (split.logits + offsets).argmax(1)
            scores = score_rows(
                objective,
                split.labels,
                predicted,
                len(offsets),
                groups=split.groups,
                num_groups=num_groups,
                units=split.units,
            )
            if (reached := rank_key_of(scores.violation, scores.value - optimism)) > to_beat:
                to_beat = reached
                report = dataclasses.replace(
                    report, best=scores, best_round=number, offsets=tuple(offsets.tolist())
                )
    return report


def add_offsets(bias: Tensor, offsets: Sequence[float]) -> Tensor:
    """Return the head's new bias. A single logit gets the difference of its two classes' offsets."""
    added = torch.tensor(offsets, dtype=torch.float64)
    return (
        (bias.detach().cpu().double() + (added.diff() if len(bias) == 1 else added))
        .to(bias.dtype)
        .to(bias.device)
    )
