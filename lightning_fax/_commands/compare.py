"""Try every cheap remedy on a checkpoint, write the page, and save the best as a checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from lightning_fax._commands import pages
from lightning_fax._commands.job import Job
from lightning_fax._commands.objective import (
    OBJECTIVE_OPTIONS,
    REQUIREMENT_MISSED,
    ObjectiveOptions,
)
from lightning_fax._commands.samples import WorstMistakes, examples_by_view
from lightning_fax._commands.usage import Command, Option
from lightning_fax._compare.compare import compare_reader
from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.rule import CHECKPOINT_KEY
from lightning_fax._model import checkpoints
from lightning_fax._model.installing import NotApplicable
from lightning_fax._model.reading import SplitReader
from lightning_fax._render import comparison as render
from lightning_fax._render.page import Page
from lightning_fax._render.summary import shown_split
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import atomic_write, check_output, check_place
from lightning_fax._util.own_files import RULE, TUNED_CHECKPOINT
from lightning_fax._util.text import show
from lightning_fax.recipes import ImageClassifier
from lightning_fax.recipes._listing import is_image_file

_COMMAND = Command(
    "compare",
    __doc__,
    "lightning-fax compare --config train.yaml --ckpt_path trained.ckpt --objective accuracy \\\n"
    '      --require "recall[melanoma]>=0.9" --out report.html --save tuned.ckpt',
    [
        *pages.page_options("report.html"),
        *OBJECTIVE_OPTIONS,
        Option(
            "--save",
            type=str | None,
            metavar="FILE",
            help="Where to save the best: FILE.ckpt is the changed model with its decision rule, "
            "and FILE.json is the rule alone, for the model as it is.",
        ),
        Option(
            "--refer",
            type=float,
            default=0.0,
            metavar="SHARE",
            help="About what share of the cases to send to a person, such as 0.05. All scores "
            "then describe the rest.",
        ),
        Option("--methods", metavar="A,B", help="Try only these remedies, such as offsets,refit."),
        Option(
            "--head",
            type=str | None,
            metavar="NAME",
            help="The last layer's name, if it cannot be found.",
        ),
    ],
)
_OTHER_KINDS = (".onnx", ".pt2", ".safetensors", ".html", ".csv", ".yaml")


def main(arguments: Sequence[str]) -> None:
    job = Job(_COMMAND, arguments)
    config = job.config
    page_file = pages.check_page(job)
    options = ObjectiveOptions(job)
    save = config["save"]
    if save is not None:
        _check_save(job, save, page_file)
    methods = config["methods"]
    if isinstance(methods, str):  # a config may give a list
        methods = methods.split(",")

    with pages.noting_warnings() as warned:
        if job.restore("val") is None:
            raise UsageError(
                "`compare` chooses on validation data. Give the config's `data` a "
                "`val_dataloader`."
            )
        objective = options.objective_for("val")
        # The data is set up once more, since its `setup` may follow the checkpoint's state.
        job.new_source()
        reader = SplitReader(job.runner)
        head = config["head"] or config.selmix_setting("head")
        comparison = compare_reader(
            reader, objective, methods=methods, refer=config["refer"], head=head
        )
        show(comparison)
        page = _page_of(job, comparison, reader)

    try:
        if save is not None:
            _save(job, comparison, save)
            page = replace(page, facts={"Saved as": save, **page.facts})
    finally:  # the page is still true of a model that could not be changed or saved
        pages.save_page(job, page, warned)
    if not page.verdict.passes:
        raise SystemExit(REQUIREMENT_MISSED)


def _check_save(job: Job, save: str, page_file: Path) -> None:
    """Refuse to replace anything but the checkpoint or the rule that an earlier `--save` wrote."""
    target = check_place(save, job.config.inputs)
    if target == page_file:
        raise UsageError("`--save` and `--out` name the same file. Give each its own.")
    suffix = target.suffix.lower()
    if suffix in _OTHER_KINDS or is_image_file(target.name):
        raise UsageError(
            f"`--save` writes a .ckpt or a .json file, and {save} names another kind of file."
        )
    check_output(save, kind=RULE if suffix == ".json" else TUNED_CHECKPOINT)


def _page_of(job: Job, comparison: Comparison, reader: SplitReader) -> Page:
    """Return the comparison's page with samples. They are loaded again, but the model does not run."""
    shown = shown_split(comparison)
    split = "test" if shown == "test" else "val"
    mistakes = WorstMistakes(job, reader.passes[split].loader)
    for batch in reader.replayed(split, comparison.details.best_logits(shown)):
        mistakes.add(batch)
    return replace(
        render.page(comparison), mistakes=mistakes.found(), examples=examples_by_view(job, "val")
    )


def _save(job: Job, comparison: Comparison, save: str) -> None:
    if Path(save).suffix.lower() == ".json":
        comparison.rule().save(save)
    else:
        _save_checkpoint(job, comparison, save)
    show(f"Saved {save}")


def _save_checkpoint(job: Job, comparison: Comparison, save: str) -> None:
    """Install the best remedy in the model, and write it with its decision rule."""
    try:
        rule = comparison.apply(job.model)
    except NotApplicable as error:
        raise UsageError(
            f"{save} was not written. {error.cause} Save the decision rule alone, with "
            "`--save rule.json`."
        ) from error
    if isinstance(job.model, ImageClassifier):
        job.model.setup("fit")  # it records the image size that its head is tuned for
    checkpoint = checkpoints.updated(job.checkpoint, job.model, job.source.base)
    checkpoint[CHECKPOINT_KEY] = rule.__getstate__()
    with atomic_write(save, job.config.inputs) as draft:
        torch.save(checkpoint, draft)
