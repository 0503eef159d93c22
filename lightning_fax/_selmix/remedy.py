"""SelMix as one of the remedies that ``compare`` tries."""

from lightning_fax._compare.problem import Held, Problem
from lightning_fax._compare.remedies import Fitted, Remedies, Remedy, without_training
from lightning_fax._model.head import CHUNK
from lightning_fax._selmix.on_features import Schedule, run_selmix, try_out
from lightning_fax._selmix.rounds import Settings
from lightning_fax._util.checks import UsageError

_STEPS, _STEPS_A_ROUND, _ROWS = 200, 10, 256
_RATE = 1.5  # over the features' mean squared norm


def _fit(remedies: Remedies, held: Held) -> Fitted:
    """Run a short SelMix. Its learning rate follows the features' scale, so that it needs no tuning."""
    problem, training = remedies.problem, remedies.problem.splits.training
    assert training is not None
    squares = sum(float(rows.square().sum()) for rows in training.features.split(CHUNK))
    lr = _RATE / (squares / len(training.labels) + (problem.linear.bias is not None) or 1)
    fresh = remedies.retraining.balanced(held) if problem.needs_fresh_head else None
    run = run_selmix(
        problem,
        held,
        _settings(problem),
        Schedule(_STEPS, _STEPS_A_ROUND, _ROWS, lr, seed=0),
        fresh,
    )
    best = run.heads[run.report.best_round]
    if (
        problem.objective._has_floors
    ):  # the round that comes nearest to them need not be the best once they are met
        heads = (best, run.heads[max(run.heads)])
        best = problem.best(
            (problem.with_offsets(head, held, only_floors=True) for head in heads), held
        )
    return Fitted(problem.with_offsets(best, held))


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
