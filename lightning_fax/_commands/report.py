"""Write one HTML page on a checkpoint: its classes and groups, its confusion matrix and its worst mistakes."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from lightning_fax._commands import pages
from lightning_fax._commands.job import Job
from lightning_fax._commands.objective import (
    OBJECTIVE_OPTIONS,
    REQUIREMENT_MISSED,
    ObjectiveOptions,
)
from lightning_fax._commands.samples import WorstMistakes, examples_by_view
from lightning_fax._commands.usage import Command, Option
from lightning_fax._compare.rule import rule_in
from lightning_fax._data.held_out import HeldOut
from lightning_fax._data.task import UNLABELED
from lightning_fax._fax.views import VIEWS, score_views
from lightning_fax._model.collector import Batch
from lightning_fax._model.learned import Learned
from lightning_fax._render import scores as render
from lightning_fax._render.page import Page
from lightning_fax._render.verdict import verdict_on
from lightning_fax._scoring.estimates import interval_of
from lightning_fax._scoring.evaluate import score_loader
from lightning_fax._scoring.score import score
from lightning_fax._scoring.unconfirmed import notes_on_rows, with_held_out
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import show
from lightning_fax.objectives import Objective
from lightning_fax.objectives._binding import bind

_COMMAND = Command(
    "report",
    __doc__,
    "lightning-fax report --config train.yaml --ckpt_path trained.ckpt --out report.html",
    [
        *pages.page_options("report.html"),
        *OBJECTIVE_OPTIONS,
        Option(
            "--split",
            type=Literal["test", "val"] | None,
            metavar="test|val",
            help="The split to score. Default: test, or val if there is no test data.",
        ),
        pages.TOKENIZER,
    ],
)
_DATA = {"test": "test data", "val": "validation data"}
_OPTIMISTIC = (
    "If this checkpoint was chosen or tuned on the validation data, these scores are optimistic."
)


def main(arguments: Sequence[str]) -> None:
    job = Job(_COMMAND, arguments)
    pages.check_page(job)
    options = ObjectiveOptions(job)
    wanted = [job.config["split"]] if job.config["split"] else ["test", "val"]

    with pages.noting_warnings() as warned:
        split = job.restore(*wanted)
        if split is None:
            raise UsageError(
                f"There is no {' or '.join(wanted)} data. Add it to the config's `data` section."
            )
        objective = options.objective_for(split)
        learned = job.learned()
        page = _scored_page(job, split, objective, learned)
        if job.source.focusing:
            page = _with_views(page, job, split, objective, learned)

    show(render.text(page.scores, page.verdict))
    for note in page.notes:
        show(note)
    pages.save_page(job, page, warned)
    if not page.verdict.passes:
        raise SystemExit(REQUIREMENT_MISSED)


def _scored_page(job: Job, split: str, objective: Objective, learned: Learned) -> Page:
    """Run the model on a split, and return the page with its scores and its worst mistakes.

    No other data has confirmed the requirements, so their confidence bounds count on test data too.
    """
    loader = job.loader(split)
    mistakes = WorstMistakes(job, loader, job.config["tokenizer"])
    rule = rule_in(job.checkpoint)
    referred: list[Tensor] = []

    def watch(batch: Batch) -> None:
        mistakes.add(batch)
        if rule is not None and rule.about["refer"] and batch.kept.any():
            referred.append(rule(batch.counted).referred)

    result = score_loader(job.runner, loader, objective, split=split, each=watch, learned=learned)
    bound = bind(objective, result.targets)
    scores = result.scores
    predicted = result.predicted
    data = _DATA[split]
    notes = notes_on_rows(scores, _DATA[split].removesuffix(" data"))
    if split == "val":
        notes.append(_OPTIMISTIC)
    if referred:
        is_referred = torch.cat(referred)[result.rows]
        predicted = predicted.clone()
        predicted[is_referred] = UNLABELED
        held_out = scores.details.held_out or HeldOut()
        scores = with_held_out(score(bound, result.targets, predicted), held_out)
        data += ", without the referred cases"
        notes.append(
            f"This checkpoint's rule refers {is_referred.double().mean():.1%} of the cases to a "
            "person, and the scores describe the rest."
        )
    return Page(
        f"Report on {Path(job.config['ckpt_path']).name}",
        scores,
        data,
        verdict=verdict_on(scores, _DATA[split], refers=bool(referred)),
        interval=interval_of(bound, result.targets, predicted),
        notes=notes,
        mistakes=mistakes.found(),
    )


def _with_views(
    page: Page, job: Job, scored_split: str, objective: Objective, learned: Learned
) -> Page:
    """Add the views of the focus, from the validation data if the test data lacks something, such as masks."""
    splits = ["test", "val"] if scored_split == "test" else ["val"]
    for split in filter(job.source.has_samples, splits):
        try:
            # The full view goes last, so that a focus which cannot be applied fails at once.
            scores = score_views(
                job.runner, job.loader(split), objective, VIEWS[::-1], split, learned
            )
            examples = examples_by_view(job, split)
        except UsageError as error:
            warnings.warn(
                f"The focus cannot be applied to the {_DATA[split]}. {error}", stacklevel=1
            )
            continue
        views = {view: scores[view] for view in VIEWS}
        data = _DATA[split] if page.data in _DATA.values() else f"{_DATA[split]}, with all cases"
        return replace(page, views=views, views_data=data, examples=examples)
    return page
