"""Write one HTML page on a checkpoint: its classes and groups, its confusion matrix and its worst mistakes."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from lightning_fax._commands.assessment import REQUIREMENT_MISSED, Assessment
from lightning_fax._commands.cautions import noting_warnings
from lightning_fax._commands.evidence import TOKENIZER_HELP, WorstMistakes, examples, focusing_of
from lightning_fax._compare.rule import rule_in
from lightning_fax._data.vocabulary import Vocabulary
from lightning_fax._data.wrapper import unwrapped
from lightning_fax._fax.view_scores import VIEWS
from lightning_fax._fax.views import scored
from lightning_fax._model.runner import running
from lightning_fax._render.page import Page
from lightning_fax._scoring.estimates import interval_of
from lightning_fax._scoring.evaluate import scores_of
from lightning_fax._scoring.scores import Scores, score_rows
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import show
from lightning_fax.objectives import Objective

_EXAMPLE = "lightning-fax report --config train.yaml --ckpt_path trained.ckpt --out report.html"
_OPTIMISTIC = (
    "If this checkpoint was chosen or tuned on the validation data, these scores are optimistic."
)
_DATA = {"test": "test data", "val": "validation data"}


class _Report(Assessment):
    def add_own_arguments(self) -> None:
        super().add_own_arguments()
        self.add_own(
            "--split",
            type=Literal["test", "val"] | None,
            metavar="test|val",
            help="The split to score. Default: test, or val if there is no test data.",
        )
        self.add_own("--tokenizer", type=str | None, metavar="NAME", help=TOKENIZER_HELP)


def main(arguments: Sequence[str]) -> None:
    cli = _Report("report", __doc__, _EXAMPLE, arguments)
    splits = [
        split
        for split in ("test", "val")
        if cli.config["split"] in (None, split) and cli.has(split)
    ]
    with noting_warnings() as cautions:
        if splits:
            cli.restore(splits[0])
        split, loader = next(
            ((name, found) for name in splits if (found := cli.loader(name)) is not None),
            ("", None),
        )
        if loader is None:
            raise UsageError(
                f"There is no {cli.config['split'] or 'test or val'} data. Add it to the config's `data` section."
            )
        objective = cli.objective(loader)
        vocabulary = Vocabulary.of(cli.config["tokenizer"], unwrapped(cli.data), cli.model)
        intervals = []

        def scoring(*rows: Any, **options: Any) -> Scores:
            found = score_rows(*rows, **options, test=split == "test")
            intervals.append(interval_of(*rows, **options))
            return found

        with running(cli.model, cli.trainer, cli.data) as runner:
            mistakes = WorstMistakes(loader, runner.layout, cli.config["thumbnails"], vocabulary)
            scores = scores_of(
                runner,
                loader,
                objective,
                runner.layout.class_names,
                each=mistakes,
                scoring=scoring,
            )
        views = _views(
            cli, [name for name in ("test", "val") if name in (split, "val")], objective
        )
    show(scores)
    data, notes = _DATA[split], [_OPTIMISTIC] * (split == "val")
    if (rule := rule_in(cli.checkpoint)) and rule.about["refer"]:
        notes.append(
            f"This checkpoint's rule refers about {100 * rule.about['refer']:g}% of the cases to a person. These "
            "scores count all cases, also those, so they differ from what `compare` showed for the rest."
        )
        show(notes[-1])
    page = Page(
        f"Report on {Path(cli.config['ckpt_path']).name}",
        scores.to_dict(),
        data,
        interval=intervals[0],
        warnings=[f"Not met: {unmet}."] if (unmet := scores._unmet()) else [],
        thin=scores._thin_support(),
        notes=notes,
        mistakes=mistakes.found(),
        **views,
    )
    cli.save_page(page, cautions)
    if scores.violation:
        show(f"At least one requirement is missed on the {data}.")
        raise SystemExit(REQUIREMENT_MISSED)


def _views(cli: Assessment, splits: Sequence[str], objective: Objective) -> dict[str, Any]:
    """Return the page's part on the focus, from the first split that has what it needs, such as masks."""
    if (focusing := focusing_of(cli.data)) is None:
        return {}
    for split in splits:
        if (loader := cli.loader(split)) is None:
            continue
        try:
            with running(cli.model, cli.trainer, cli.data) as runner:
                found = {
                    view: scored(runner, focusing, loader, objective, view).scores
                    for view in reversed(VIEWS)
                }
                pictures = examples(runner, focusing, loader) if cli.config["thumbnails"] else {}
        except UsageError as error:
            warnings.warn(
                f"The focus cannot be applied to the {_DATA[split]}. {error}", stacklevel=1
            )
        else:
            views = {view: found[view].to_dict() for view in VIEWS}
            return {"views": views, "views_data": _DATA[split], "examples": pictures}
    return {}
