"""SelMix as one of the remedies that ``compare`` tries."""

from lightning_fax._analysis.head_weights import CHUNK
from lightning_fax._analysis.problem import Held, Problem
from lightning_fax._analysis.remedies import Fitted, Remedies, Remedy, without_training
from lightning_fax._core.checks import UsageError
from lightning_fax._selmix.on_features import Schedule, run_selmix, try_out
from lightning_fax._selmix.rounds import Settings

_STEPS, _STEPS_A_ROUND, _ROWS = 200, 10, 256
_RATE = 1.5  # over the features' mean squared norm


def _fit(remedies: Remedies, held: Held) -> Fitted:
    """The rate follows the features' scale, and the batch size is not the user's, which suits a whole network."""
    problem, training = remedies.problem, remedies.problem.splits.training
    assert training is not None
    squares = sum(float(rows.square().sum()) for rows in training.features.split(CHUNK))
    lr = _RATE / (squares / len(training.labels) + (problem.linear.bias is not None) or 1)
    fresh = remedies.retraining.balanced(held) if problem.needs_fresh_head else None
    run = run_selmix(problem, held, _settings(problem), Schedule(_STEPS, _STEPS_A_ROUND, _ROWS, lr, seed=0), fresh)
    if not problem.objective._has_floors:
        best = run.heads[run.report.best_round]
        pays = best.bias is not None and problem.offsets_pay(problem.logits(best), held)
        return Fitted(remedies.enforce_constraints(best, held, pays))
    heads = (run.heads[number] for number in sorted({run.report.best_round, max(run.heads)}))
    return Fitted(problem.best((remedies.enforce_constraints(head, held, always=True) for head in heads), held))


def _obstacle(problem: Problem) -> str | None:
    if reason := without_training(problem):
        return reason
    try:
        try_out(problem, _settings(problem))
    except UsageError as error:
        return str(error)
    return None


def _settings(problem: Problem) -> Settings:
    """Return the defaults of ``fine_tune_head``."""
    return Settings.checked(problem.objective, None, 0.6, 0.5, 5)


SELMIX = Remedy(_fit, _obstacle)
