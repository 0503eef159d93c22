"""The callback's offsets. Each candidate takes one more validation pass, and up to two more measure the result."""

from collections.abc import Iterator

from torch import nn

from lightning_fax._data.outputs import Outputs
from lightning_fax._model.head import Head
from lightning_fax._scoring.report import Report
from lightning_fax._selmix.finishing import NO_BIAS, Candidate, finish, with_note
from lightning_fax._selmix.fit import Fit
from lightning_fax._selmix.run_state import snapshot
from lightning_fax._selmix.validation import Validation
from lightning_fax._util.trainer import averages_weights

_NOT_RESTORED = (
    "No offsets were tried, as `restore_best=False` leaves the last weights as they are."
)


def try_offsets(fit: Fit, validation: Validation) -> Report:
    """Try offsets on round 0, the best round and the last, and return the final report.

    If they help, the run keeps the weights with them. The model is left as it was.
    """
    run = fit.run
    report = run.rounds.report
    assert report is not None
    model = fit.head.model
    bias = fit.head.layer.bias
    if not fit.options.restore_best:
        return with_note(report, _NOT_RESTORED)
    if not isinstance(bias, nn.Parameter):
        return with_note(report, NO_BIAS)

    live = snapshot(model)
    # The model holds the last round, unless it has trained since or an average was validated.
    last = live if run.measured and not averages_weights(fit.trainer) else None
    known = {0: run.weights.start, run.rounds.latest: last, report.best_round: run.weights.best}
    weights = {number: found for number, found in sorted(known.items()) if found is not None}

    def candidates() -> Iterator[Candidate]:
        for number in weights:
            model.load_state_dict(weights[number], strict=False)
            # Only the bias changes, and the model itself gives the logits.
            head = Head(None, bias.detach().cpu().double().clone(), bias.dtype)
            yield Candidate(number, head, validation.rows(of_head=True))

    def install(number: int, head: Head) -> None:
        assert head.bias is not None
        model.load_state_dict(weights[number], strict=False)
        bias.detach().copy_(head.bias)

    def measure(number: int, head: Head) -> Outputs:
        install(number, head)
        return validation.rows()

    agree = fit.trainer.strategy.broadcast
    try:
        objective = run.rounds.objective
        found = finish(
            objective, report, candidates(), measure, bias.device, pushes=1, agree=agree
        )
        result, head = agree(found)
        if head is not None:
            install(result.best_round, head)
            run.weights.final = snapshot(model)
    finally:
        model.load_state_dict(live, strict=False)
    return result
