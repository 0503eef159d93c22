"""Try every cheap remedy on a checkpoint, write the page, and save the best as a checkpoint."""

import dataclasses
from collections.abc import Sequence

import torch

from lightning_fax._analysis.comparison import Comparison
from lightning_fax._analysis.ranking import interval_of
from lightning_fax._commands.assessment import FLOORS_BROKEN, Assessment
from lightning_fax._commands.cautions import noting_warnings
from lightning_fax._commands.evidence import WorstMistakes, examples, focusing_of
from lightning_fax._core.checks import UsageError
from lightning_fax._core.files import atomic_write, check_output
from lightning_fax._core.tables import show
from lightning_fax._extract.runner import running
from lightning_fax._lightning import checkpoints
from lightning_fax._lightning.wrapper import unwrapped
from lightning_fax._render.page import Page
from lightning_fax._workflows.compare import compare
from lightning_fax.objectives import Objective
from lightning_fax.recipes import ImageClassifier
from lightning_fax.recipes._listing import is_image_file

_SUFFIXES = (".ckpt", ".pt", ".pth")
_EXAMPLE = (
    "lightning-fax compare --config train.yaml --ckpt_path trained.ckpt --objective accuracy \\\n"
    '      --require "recall[melanoma]>=0.9" --out report.html --save tuned.ckpt'
)


class _Compare(Assessment):
    def add_own_arguments(self) -> None:
        super().add_own_arguments()
        self.add_own("--save", type=str | None, metavar="FILE", help="Where to save the best, as a checkpoint.")
        self.add_own("--methods", metavar="A,B", help="Try only these remedies, such as offsets,refit.")
        self.add_own("--head", type=str | None, metavar="NAME", help="The last layer's name, if it cannot be found.")


def main(arguments: Sequence[str]) -> None:
    cli = _Compare("compare", __doc__, _EXAMPLE, arguments)
    model, config, save = cli.model, cli.config, cli.config["save"]
    if save is not None:
        _check_save(save, cli)
    if not cli.has("val"):
        raise UsageError("`compare` chooses on validation data. Give the config's `data` a `val_dataloader`.")
    methods = config["methods"].split(",") if isinstance(config["methods"], str) else config["methods"]
    with noting_warnings() as cautions:
        cli.restore("val")
        objective, head = cli.objective(cli.loader("val")), config["head"] or cli.selmix_setting("head")
        comparison = compare(model, cli.data, objective, methods=methods, head=head, trainer=cli.trainer)
        show(comparison)
        comparison.apply(model)
        if save is not None:
            if isinstance(model, ImageClassifier):
                model.setup("fit")  # its head now suits this data's image size
            with atomic_write(save, cli.inputs) as draft:
                torch.save(checkpoints.updated(cli.checkpoint, model, unwrapped(cli.data)), draft)
            show(f"Saved {save}")
        page = _page_of(comparison, objective, cli)
    if save is not None:
        page = dataclasses.replace(page, facts={"Saved as": save, **page.facts})
    cli.save_page(page, cautions)
    if not comparison.floors_met.get(comparison.best, True):
        raise SystemExit(FLOORS_BROKEN)


def _page_of(comparison: Comparison, objective: Objective, cli: Assessment) -> Page:
    """Add the samples, which a ``Comparison`` does not hold. The model has the best head by now."""
    loader, focusing = cli.loader("test" if comparison.test else "val"), focusing_of(cli.data)
    is_swapped = comparison.view == "swapped" and not comparison.test  # test data is scored as it is
    show_data = cli.config["thumbnails"]
    with running(cli.model, cli.trainer, cli.data) as runner:
        mistakes = WorstMistakes(loader, runner.layout, show_data)
        view = focusing.swapper(loader, runner.transferred) if focusing and is_swapped else None
        for read in runner.read(loader, "Finding mistakes", view):
            mistakes(read)
        pictures = examples(runner, focusing, cli.loader("val")) if focusing and show_data else {}
    page = dataclasses.replace(comparison._as_page(), mistakes=mistakes.found(), examples=pictures)
    if comparison.test:
        page = dataclasses.replace(page, interval=interval_of(objective, comparison.test[comparison.best]))
    return page


def _check_save(save: str, cli: Assessment) -> None:
    """The data may read any file, so only a checkpoint is ever replaced."""
    target = check_output(save, cli.inputs)
    if target == check_output(cli.config["out"]):
        raise UsageError("`--save` and `--out` name the same file. Give each its own.")
    if is_image_file(target.name) or (target.exists() and target.suffix.lower() not in _SUFFIXES):
        raise UsageError(f"`--save` writes a checkpoint, and {save} names another kind of file. End it with .ckpt.")
