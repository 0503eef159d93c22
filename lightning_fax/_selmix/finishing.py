"""The offsets that end a SelMix run. Training turns the decision boundary, and one number a class then places it."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fax._compare.offsets import correct_rounding, useful_offsets
from lightning_fax._data.outputs import Outputs
from lightning_fax._model.head import Head
from lightning_fax._scoring.cautions import FewSamplesWarning, thin_support
from lightning_fax._scoring.ordering import verdict_key
from lightning_fax._scoring.report import Report, setbacks
from lightning_fax._scoring.score import score
from lightning_fax._scoring.scores import Scores
from lightning_fax.objectives._base import BoundObjective

NO_BIAS = "No offsets were tried, as the head has no bias to add them to."
_NO_GAIN = (
    "Offsets were tried and left out: with them in the head's bias, the model did not score "
    "better."
)


class Candidate(NamedTuple):
    """A round that may become the result. ``outputs`` are the validation rows with its head's logits."""

    round: int
    head: Head
    outputs: Outputs


def finish(
    objective: BoundObjective,
    report: Report,
    candidates: Iterable[Candidate],
    measure: Callable[[int, Head], Outputs],
    device: torch.device,
    pushes: int = 8,
    agree: Callable[[Any], Any] = lambda choice: choice,
) -> tuple[Report, Head | None]:
    """Tune offsets for each candidate, and take the best of them if it beats the best round without offsets.

    Args:
        objective: The run's objective, which knows that the best round is picked on these rows.
        report: The run's rounds.
        candidates: The rounds to try. Ties go to the first.
        measure: Given a round's number and a head, it returns the validation rows with the logits that this round's
            model really gives with that head.
        device: Where to search for the offsets.
        pushes: How many more times ``measure`` may be called to mend a requirement that rounding has broken.
        agree: Returns rank 0's choice, where all ranks must go on to measure the same head.

    Returns:
        The final report, and the head with its offsets, or None if the best round stands as it is.
    """
    recall_before = report.start.recall.maximum(report.best.recall)

    winner = None
    to_beat = verdict_key(report.best)
    for number, head, outputs in candidates:
        offsets, optimism = useful_offsets(objective, outputs, recall_before, device=device)
        if not offsets.any():
            continue
        scores = _scores(objective, outputs, offsets)
        # A candidate's value counts as it is on rows that the search for its offsets did not see.
        reached = verdict_key(scores, optimism)
        if reached > to_beat:
            to_beat = reached
            winner = number, head, offsets, scores.violation
    winner = agree(winner)
    if winner is None:
        return report, None

    # The report must describe what the model gives, which may round the bias, or not use it.
    number, head, offsets, expected_violation = winner
    shifted = head.shifted(offsets)
    final = shifted
    measured = measure(number, shifted)
    scores = _scores(objective, measured)
    if scores.violation > expected_violation:
        final, outputs = correct_rounding(
            objective,
            shifted,
            # The first head has been measured, and for the callback that took a whole pass.
            lambda pushed: measured if pushed is shifted else measure(number, pushed),
            recall_before,
            pushes,
            device,
        )
        scores = _scores(objective, outputs)
        offsets = final.offsets_from(head)
    if verdict_key(scores) <= verdict_key(report.best):
        return with_note(report, _NO_GAIN), None
    return replace(report, best=scores, best_round=number, offsets=tuple(offsets.tolist())), final


def warn_of_result(report: Report) -> None:
    """Warn of too few validation samples, of a requirement that is not met, and of a class that was given up."""
    few_samples = thin_support(report.best, "validation")
    if few_samples:
        warnings.warn(few_samples, FewSamplesWarning, stacklevel=4)
    for message in setbacks(report):
        warnings.warn(message, stacklevel=4)


def with_note(report: Report, note: str) -> Report:
    return replace(report, notes=(*report.notes, note))


def _scores(objective: BoundObjective, outputs: Outputs, offsets: Tensor | int = 0) -> Scores:
    assert outputs.logits is not None
    return score(objective, outputs.targets, outputs.task.predict(outputs.logits + offsets))
