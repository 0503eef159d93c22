"""The notes of a comparison: what a reader must know about the methods and the data."""

import math
from collections.abc import Iterator, Mapping

from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.problem import Problem
from lightning_fax._data.splits import NOT_SCORED
from lightning_fax._util.text import join_truncated, plain

_FAR_BELOW = 0.05  # of the validation value; a smaller fall gets no note, however certain it is
# Of a 95% interval's half. Random splits of one source differ by more once in 2,000 comparisons.
_BEYOND_CHANCE = 1.7


def on_left_out(reasons: Mapping[str, str]) -> Iterator[str]:
    """Yield a note for each reason, with the methods that were left out for it."""
    for reason in dict.fromkeys(reasons.values()):
        names = ", ".join(name for name in reasons if reasons[name] == reason)
        yield f"Left out: {names}. {reason}"


def on_data(problem: Problem) -> Iterator[str]:
    """Yield notes on the classes that a split lacks, on test data that is not scored, and on the view."""
    splits = problem.splits
    task = problem.task
    effect = task.choose(one_class="their recall may fall", tags="they cannot be tuned")
    by_split = {"training": splits.train_counts, "validation": problem.targets.class_counts()}
    for split, counts in by_split.items():
        if counts is not None and not counts.all():
            absent = [task.name(k) for k, count in enumerate(counts.tolist()) if not count]
            yield (
                f"The {split} data has no sample of these {task.plural}, so {effect}: "
                f"{join_truncated(absent)}."
            )
    if splits.test is not None and problem.test is None:
        yield f"{NOT_SCORED} It has no groups."
    if splits.view:
        yield (
            "Use the swapped validation score if what the focus removes will be unrelated to the "
            "class in production. Otherwise use the full score."
        )


def on_fall(comparison: Comparison, highest_on_test: float) -> list[str]:
    """Return a note if the best method's test value lies further below its validation value than chance allows.

    ``highest_on_test`` is the upper end of the test value's interval.
    """
    best = comparison.best
    expected = comparison.validation[best].value
    found = comparison.test[best].value
    noise = math.hypot(expected - comparison.intervals[best][0], highest_on_test - found)
    if expected - found <= max(_BEYOND_CHANCE * noise, _FAR_BELOW * abs(expected)):
        return []
    return [
        f"On the test data, {plain(best, 48)} scores {found:.3f}, far below its {expected:.3f} on "
        "the validation data. That is more than chance explains, so do not rely on the estimate. "
        "Validate on data from the source that the model will meet, and name any patient, user or "
        "day that ties rows together as `keep_together`."
    ]
