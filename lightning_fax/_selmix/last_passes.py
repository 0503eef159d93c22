"""The callback's offsets. Each candidate takes one more validation pass, and one more measures the result."""

import dataclasses
from collections.abc import Iterator

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_fax._data.splits import Split
from lightning_fax._model.changes import Changes
from lightning_fax._scoring.ordering import rank_key
from lightning_fax._scoring.scores import Report, score
from lightning_fax._selmix import finishing
from lightning_fax._selmix.best_weights import Weights, snapshot
from lightning_fax._selmix.measuring import Measuring
from lightning_fax._selmix.run_state import RunState
from lightning_fax._util.trainer import averages_weights

_NOT_RESTORED = (
    "No offsets were tried, as `restore_best=False` leaves the last weights as they are."
)
_NO_GAIN = "Offsets were tried and left out: with them in the head's bias, the model did not score better."


def finish(trainer: Trainer, measuring: Measuring, run: RunState, restore_best: bool) -> None:
    """Set the run's result: the best of round 0, the best round and the last, each with offsets."""
    report, layer = run.rounds.report, measuring.head.layer
    assert report is not None
    if not restore_best or not isinstance(layer.bias, torch.nn.Parameter):
        run.result = dataclasses.replace(
            report, notes=(finishing.NO_BIAS if restore_best else _NOT_RESTORED,)
        )
        return
    model, live = measuring.head.model, snapshot(measuring.head.model)
    last = live if run.measured and not averages_weights(trainer) else None
    known = {
        0: run.weights.start,
        len(report.values) - 1: last,
        report.best_round: run.weights.best,
    }
    weights = {number: found for number, found in sorted(known.items()) if found is not None}

    def candidates() -> Iterator[tuple[int, Split]]:
        for number, own in weights.items():
            model.load_state_dict(own, strict=False)
            yield number, _split_of(*measuring.own_pass(keep_rows=True).rows())

    with Changes() as changes:
        changes.callback(model.load_state_dict, live, strict=False)
        result = trainer.strategy.broadcast(
            finishing.with_offsets(run.rounds.objective, report, candidates())
        )
        if result.offsets is not None:
            model.load_state_dict(weights[result.best_round], strict=False)
            result, run.weights.final = _enforce_constraints(trainer, measuring, run, result)
    run.result = result


def _enforce_constraints(
    trainer: Trainer, measuring: Measuring, run: RunState, result: Report
) -> tuple[Report, Weights | None]:
    """Report what the model really gives with the offsets in its bias. Where rounding breaks a floor, correct once."""
    plain, objective, layer = run.rounds.report, run.rounds.objective, measuring.head.layer
    assert plain is not None and result.offsets is not None
    landed: tuple[Report, Weights | None] = dataclasses.replace(plain, notes=(_NO_GAIN,)), None
    bias, offsets = layer.bias.detach().clone(), result.offsets
    for _ in range(2):
        layer.bias.detach().copy_(finishing.add_offsets(bias, offsets))
        measured = measuring.own_pass(keep_rows=True)
        scores = score(objective, measured.finish().confusion)
        if rank_key(scores) > rank_key(landed[0].best):
            landed = (
                dataclasses.replace(result, best=scores, offsets=offsets),
                snapshot(measuring.head.model),
            )
        if scores.violation <= result.best.violation:
            break
        now, rows = dataclasses.replace(plain, best=scores), _split_of(*measured.rows(own=False))
        more = trainer.strategy.broadcast(
            finishing.with_offsets(objective, now, [(0, rows)], only_floors=True)
        )
        if more.offsets is None:
            break
        offsets = tuple(
            first + second for first, second in zip(offsets, more.offsets, strict=True)
        )
    return landed


def _split_of(
    logits: Tensor, labels: Tensor, groups: Tensor | None, units: Tensor | None = None
) -> Split:
    return Split(logits[:, :0], labels, groups, logits, units)
