"""Try every cheap remedy on a checkpoint, write the page, and save the best as a checkpoint."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch

from lightning_fax._commands.assessment import REQUIREMENT_MISSED, Assessment
from lightning_fax._commands.cautions import noting_warnings
from lightning_fax._commands.evidence import WorstMistakes, examples, focusing_of
from lightning_fax._compare.compare import compare_source
from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.rule import CHECKPOINT_KEY, Rule
from lightning_fax._data.vocabulary import Vocabulary
from lightning_fax._data.wrapper import unwrapped
from lightning_fax._model import checkpoints
from lightning_fax._model.applying import NotApplicable
from lightning_fax._model.sources import Source
from lightning_fax._render import comparison as render
from lightning_fax._render.page import Page
from lightning_fax._render.summary import shown_split
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import atomic_write, check_output
from lightning_fax._util.text import show
from lightning_fax.recipes import ImageClassifier
from lightning_fax.recipes._listing import is_image_file

_CHECKPOINTS = (".ckpt", ".pt", ".pth")
_OTHER_KINDS = (".onnx", ".pt2", ".safetensors", ".html", ".csv", ".yaml")
_EXAMPLE = (
    "lightning-fax compare --config train.yaml --ckpt_path trained.ckpt --objective accuracy \\\n"
    '      --require "recall[melanoma]>=0.9" --out report.html --save tuned.ckpt'
)


class _Compare(Assessment):
    def add_own_arguments(self) -> None:
        super().add_own_arguments()
        self.add_own(
            "--save",
            type=str | None,
            metavar="FILE",
            help="Where to save the best: FILE.ckpt is the changed model with its decision rule, and FILE.json is "
            "the rule alone, for the model as it is.",
        )
        self.add_own(
            "--refer",
            type=float,
            default=0.0,
            metavar="SHARE",
            help="About what share of the cases to send to a person, such as 0.05. All scores then describe the rest.",
        )
        self.add_own(
            "--methods", metavar="A,B", help="Try only these remedies, such as offsets,refit."
        )
        self.add_own(
            "--head",
            type=str | None,
            metavar="NAME",
            help="The last layer's name, if it cannot be found.",
        )


def main(arguments: Sequence[str]) -> None:
    cli = _Compare("compare", __doc__, _EXAMPLE, arguments)
    model, config, save = cli.model, cli.config, cli.config["save"]
    if save is not None:
        _check_save(save, cli)
    if not cli.has("val"):
        raise UsageError(
            "`compare` chooses on validation data. Give the config's `data` a `val_dataloader`."
        )
    methods = (
        config["methods"].split(",") if isinstance(config["methods"], str) else config["methods"]
    )
    with noting_warnings() as cautions:
        cli.restore("val")
        objective, head = (
            cli.objective(cli.loader("val")),
            config["head"] or cli.selmix_setting("head"),
        )
        source = Source(model, cli.data, cli.trainer, None)
        comparison = compare_source(source, objective, methods, config["refer"], head)
        show(comparison)
        page = _page_of(comparison, source, cli)
    try:
        if save is not None:
            _save(comparison, save, cli)
            page = dataclasses.replace(page, facts={"Saved as": save, **page.facts})
    finally:  # the page is still true of a model that could not be changed or saved
        cli.save_page(page, cautions)
    if not comparison.floors_met.get(comparison.best, True):
        raise SystemExit(REQUIREMENT_MISSED)


def _save(comparison: Comparison, save: str, cli: Assessment) -> None:
    if Path(save).suffix.lower() == ".json":
        comparison.rule().save(save)
    else:
        try:
            rule = comparison.apply(cli.model)
        except NotApplicable as error:
            raise UsageError(
                f"{save} was not written. {error.cause} Save the decision rule alone, with `--save rule.json`."
            ) from error
        assert rule is not None
        if isinstance(cli.model, ImageClassifier):
            cli.model.setup("fit")  # its head now suits this data's image size
        changed = checkpoints.updated(cli.checkpoint, cli.model, unwrapped(cli.data))
        with atomic_write(save, cli.inputs) as draft:
            torch.save({**changed, CHECKPOINT_KEY: rule._stored()}, draft)
    show(f"Saved {save}")


def _page_of(comparison: Comparison, source: Source, cli: Assessment) -> Page:
    """Add the samples, which a ``Comparison`` does not hold. They are loaded again, but the model does not run."""
    assert comparison._outcome is not None
    name, _ = shown_split(comparison)
    split, show_data = {"validation": "val", "test": "test"}[name], cli.config["thumbnails"]
    vocabulary = Vocabulary.of(None, source.data, cli.model)
    mistakes = WorstMistakes(source.loaders[split], source.layout, show_data, vocabulary)
    for read in source.replayed(split, comparison._outcome.best_scores(name)):
        mistakes(read)
    pictures = {}
    if (focusing := focusing_of(cli.data)) and show_data:
        with source.run(cli.model) as runner:
            pictures = examples(runner, focusing, source.loaders["val"])
    return dataclasses.replace(
        render.page(comparison), mistakes=mistakes.found(), examples=pictures
    )


def _check_save(save: str, cli: Assessment) -> None:
    """The data may read any file, so only a checkpoint or a rule is ever replaced."""
    target = check_output(save, cli.inputs)
    if target == check_output(cli.config["out"]):
        raise UsageError("`--save` and `--out` name the same file. Give each its own.")
    suffix = target.suffix.lower()
    if suffix == ".json" and target.exists():
        Rule.load(target)
    elif (
        is_image_file(target.name)
        or suffix in _OTHER_KINDS
        or (target.exists() and suffix not in _CHECKPOINTS)
    ):
        raise UsageError(
            f"`--save` writes a .ckpt or a .json file, and {save} names another kind of file."
        )
