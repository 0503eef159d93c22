"""The remedies that ``compare`` tries. Each turns the validation rows that it may use into a head."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fax._analysis.head_weights import CHUNK, HeadWeights
from lightning_fax._analysis.problem import FOLDS, NONE_HELD, Held, Problem
from lightning_fax._analysis.ranking import Trial
from lightning_fax._analysis.reports import Scores
from lightning_fax._analysis.retraining import Retraining
from lightning_fax._selmix.on_features import Schedule, run_selmix
from lightning_fax._selmix.rounds import Settings

ON_LOGITS = ("as_is", "logit_adjustment", "offsets")
METHODS = (*ON_LOGITS, "balanced", "reweighted", "refit", "dfr", "selmix")  # of equals, the earlier is kept

_STRENGTHS = sorted((tenths / 10 for tenths in range(21)), key=lambda strength: abs(strength - 1))
_PRIOR_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_SELMIX_STEPS, _SELMIX_ROUND, _SELMIX_ROWS = 200, 10, 256
_SELMIX_RATE = 1.5  # over the features' mean squared norm


class Fitted(NamedTuple):
    """``unmet`` holds out-of-fold scores that break a floor, where the head has learned from the validation rows."""

    head: HeadWeights
    unmet: Scores | None = None


class Remedies:
    """The public methods are named as in ``METHODS``."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._retraining = problem, Retraining(problem)

    def as_is(self, held: Held) -> Fitted:
        return Fitted(self._problem.start)

    def logit_adjustment(self, held: Held) -> Fitted:
        problem = self._problem
        logits, log_prior = problem.logits(problem.start), problem.splits.train_counts.clamp_min(1).log()
        offsets = self._best_multiple(logits, log_prior.mean() - log_prior, _STRENGTHS, held)
        return Fitted(
            self._enforce_constraints(problem.start.shifted(offsets), held, always=problem.objective._has_floors)
        )

    def offsets(self, held: Held) -> Fitted:
        return Fitted(self._enforce_constraints(self._problem.start, held, always=True))

    def balanced(self, held: Held) -> Fitted:
        return self._finished(self._retraining.balanced(held), None, held)

    def reweighted(self, held: Held) -> Fitted:
        return self._finished(self._retraining.reweighted(held), None, held)

    def refit(self, held: Held) -> Fitted:
        return self._finished(*self._retraining.refit(held), held)

    def dfr(self, held: Held) -> Fitted:
        return self._finished(*self._retraining.dfr(held), held)

    def selmix(self, held: Held) -> Fitted:
        """The rate follows the features' scale, and the batch size is not the user's, which suits a whole network."""
        problem, training = self._problem, self._problem.splits.training
        assert training is not None
        squares = sum(float(rows.square().sum()) for rows in training.features.split(CHUNK))
        lr = _SELMIX_RATE / (squares / len(training.labels) + (problem.start.bias is not None) or 1)
        schedule = Schedule(_SELMIX_STEPS, _SELMIX_ROUND, _SELMIX_ROWS, lr, seed=0)
        fresh = self._retraining.balanced(held) if problem.needs_fresh_head else None
        run = run_selmix(problem, held, selmix_settings(problem), schedule, fresh)
        if not problem.objective._has_floors:
            best = run.heads[run.report.best_round]
            return Fitted(
                self._enforce_constraints(
                    best, held, best.bias is not None and problem.offsets_pay(problem.logits(best), held)
                )
            )
        heads = (run.heads[number] for number in sorted({run.report.best_round, max(run.heads)}))
        return Fitted(problem.best((self._enforce_constraints(head, held, always=True) for head in heads), held))

    def _finished(self, head: HeadWeights, out_of_fold: Callable[[], Tensor] | None, held: Held) -> Fitted:
        """Move a head for balanced classes towards the validation data's frequencies, and then add offsets."""
        problem = self._problem
        if head.bias is None and not problem.objective._has_floors:
            return Fitted(head)
        logits = out_of_fold() if out_of_fold else problem.logits(head)
        if head.bias is not None:
            offsets = self._towards_prior(logits, held)
            moved = logits + offsets
            if problem.rank_key(moved.argmax(1), held)[0] < 0 or problem.offsets_pay(moved, held):
                offsets = offsets + problem.offsets(moved, held)
            head, logits = head.shifted(offsets), logits + offsets
        if (
            out_of_fold
            and problem.objective._has_floors
            and (scores := problem.scores(logits.argmax(1), held)).violation
        ):
            return Fitted(head, scores)
        return Fitted(
            self._enforce_constraints(head, held, always=False)
        )  # the user will check the floors with this very head

    def _enforce_constraints(self, head: HeadWeights, held: Held, always: bool) -> HeadWeights:
        problem = self._problem
        if head.bias is None or not (always or problem.rank_key(problem.logits(head).argmax(1), held)[0] < 0):
            return head
        return problem.correct_rounding(head.shifted(problem.offsets(problem.logits(head), held)), held)

    def _towards_prior(self, logits: Tensor, held: Held) -> Tensor:
        labels = self._problem.splits.validation.labels[self._problem.usable(held)]
        log_prior = labels.bincount(minlength=logits.shape[1]).clamp_min(1).log()
        return self._best_multiple(logits, log_prior - log_prior.mean(), _PRIOR_STRENGTHS, held)

    def _best_multiple(self, logits: Tensor, offsets: Tensor, strengths: Sequence[float], held: Held) -> Tensor:
        def merit(strength: float) -> tuple[float, float]:
            return self._problem.rank_key((logits + strength * offsets).argmax(1), held)

        return max(strengths, key=merit) * offsets


def selmix_settings(problem: Problem) -> Settings:
    """The defaults of ``fine_tune_head``."""
    return Settings.checked(problem.objective, None, 0.6, 0.5, 5)


def cross_fitted(
    problem: Problem, remedy: Callable[[Held], Fitted], done: Callable[[], object]
) -> tuple[Trial, HeadWeights]:
    """Predict each fold with a head that never used it, and return the head that uses all rows too."""
    began, cache = time.perf_counter(), problem.splits
    predicted, on_full = torch.empty(2, len(problem.folds), dtype=torch.long)
    for fold in range(FOLDS):
        head, rows = remedy(frozenset({fold})).head, problem.folds == fold
        predicted[rows] = head.predict(cache.validation.features[rows])
        if cache.full is not None:
            on_full[rows] = head.predict(cache.full[rows])
        done()
    head, unmet = remedy(NONE_HELD)
    done()
    views = {} if cache.full is None else {"full": problem.scores(on_full)}
    return Trial(
        predicted, time.perf_counter() - began, problem.test_scores(head), unmet or problem.scores_of(head), views
    ), head
