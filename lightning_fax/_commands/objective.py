"""The objective that `report` and `compare` score by, from `--objective`, `--require` and `--confidence`."""

import argparse
from collections.abc import Callable
from typing import Any

from lightning_fax._commands.job import Job
from lightning_fax._commands.requirements import Requirement, constrained
from lightning_fax._commands.usage import Option
from lightning_fax._model.reading import training_counts
from lightning_fax._util.checks import UsageError
from lightning_fax.objectives import Objective
from lightning_fax.objectives._binding import bind
from lightning_fax.objectives._checks import DEFAULT_CONFIDENCE
from lightning_fax.objectives._constrained import as_objective

REQUIREMENT_MISSED = 3  # the exit status; 1 and 2 are errors


class _Append(argparse.Action):
    """Works as argparse's "append", but a config may have given one value without a list."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: Any = None) -> None:
        earlier = _as_list(getattr(namespace, self.dest, None))
        setattr(namespace, self.dest, [*earlier, value])


OBJECTIVE_OPTIONS = [
    Option(
        "--objective",
        type=Objective | Callable[..., Any] | str | None,
        metavar="NAME",
        help="The score to maximise, such as accuracy, min_recall or worst_group. Default: the "
        "`selmix` section's objective, or else mean_recall (macro_f1 with several labels a "
        "sample).",
    ),
    Option(
        "--require",
        action=_Append,
        metavar="REQUIREMENT",
        help='A level that the model must meet, such as "recall[melanoma]>=0.9", "recall>=0.8" '
        '(every class), "recall[cat]@each>=0.8" (every group), "accuracy>=0.7" or '
        '"gap(recall[cat])<=0.05". Repeat it for several. If one is missed, the exit status is '
        f"{REQUIREMENT_MISSED}.",
    ),
    Option(
        "--confidence",
        type=float | None,
        metavar="LEVEL",
        default=DEFAULT_CONFIDENCE,
        help="How sure you must be that the requirements of `--require` hold on new data. With "
        "null, tuning only meets their levels, and new data misses each about half the time.",
    ),
]


class ObjectiveOptions:
    """Reads a job's options at once, so that a mistake in them shows before the data is set up."""

    def __init__(self, job: Job) -> None:
        self._job = job
        texts = _as_list(job.config["require"])
        self._requirements = [Requirement.parse(str(text)) for text in texts]
        self._confidence = job.config["confidence"]
        if self._confidence not in (None, DEFAULT_CONFIDENCE) and not texts:
            raise UsageError(
                "`--confidence` applies to the requirements of `--require`, and there are none."
            )
        chosen = job.config["objective"] or job.config.selmix_setting("objective")
        self._chosen = as_objective(chosen) if chosen else None

    def objective_for(self, split: str) -> Objective:
        """Return the objective under its requirements, for a held-out split of the restored job."""
        loader = self._job.loader(split)
        with self._job.runner as runner:
            task = runner.task_of(loader)
        names = self._job.class_names(split)
        floors = [one.constraint(names, self._confidence) for one in self._requirements]
        objective = constrained(self._chosen or task.default_objective, floors)
        if not bind(objective).reads_train_counts:
            return objective

        if not self._job.source.has_samples("train"):
            raise UsageError(
                "This objective tells head classes from tail classes by their training counts, "
                "and there is no training data. Add it to the config's `data` section, or list "
                "the classes as the objective's `tail`."
            )
        return objective.bind(training_counts(runner, len(names or ())).tolist())


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
