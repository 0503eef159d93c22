"""SelMix as one of the remedies that ``compare`` tries."""

from lightning_fax._compare.problem import Held, Problem
from lightning_fax._compare.retraining import Retraining
from lightning_fax._model.head import CHUNK, Head
from lightning_fax._selmix.algorithm import Settings
from lightning_fax._selmix.on_features import Schedule, run_selmix, try_out

__all__ = ["fit", "try_out"]

# The steps of a run, and its rate over the features' mean squared norm. With many classes, a step
# costs more and the short run scores the same. With few, it loses up to a point.
_LONG_RUN = 200, 1.5
_SHORT_RUN = 100, 2.0
_MANY_CLASSES = 64


def fit(problem: Problem, retraining: Retraining, held: Held) -> Head:
    """Return the head of a short SelMix run, which ends with offsets as the other remedies do."""
    steps, rate = _SHORT_RUN if problem.task.num_classes >= _MANY_CLASSES else _LONG_RUN
    lr = rate / _mean_square(problem)
    schedule = Schedule(steps=steps, steps_a_round=10, rows=256, lr=lr, seed=0)
    fresh = retraining.balanced(held) if problem.needs_fresh_head else None
    run = run_selmix(problem, held, Settings(), schedule, fresh)
    head = run.heads[run.report.best_round]
    if problem.objective.has_requirements:
        # The round that comes nearest to them need not be the best once they are met.
        candidates = head, run.heads[max(run.heads)]
        meeting = (problem.with_offsets(each, held, only_floors=True) for each in candidates)
        head = problem.best(meeting, held)
    return problem.with_offsets(head, held)


def _mean_square(problem: Problem) -> float:
    """Return the features' mean squared norm. A rate that follows it needs no tuning."""
    training = problem.splits.training
    assert training is not None and training.features is not None
    squares = sum(float(rows.square().sum()) for rows in training.features.split(CHUNK))
    mean_square = squares / len(training)
    if problem.linear.bias is not None:
        mean_square += 1  # the bias is the weight of a feature that is always 1
    return mean_square or 1
