"""Write one HTML page on a checkpoint: its classes and groups, its confusion matrix and its worst mistakes."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from lightning_fax._commands.assessment import FLOORS_BROKEN, Assessment
from lightning_fax._commands.evidence import WorstMistakes, examples, focusing_of
from lightning_fax._comparison import Trial, compared
from lightning_fax._core.checks import UsageError
from lightning_fax._core.tables import show
from lightning_fax._fax.leaning import VIEWS
from lightning_fax._fax.views import scored
from lightning_fax._lightning.trainer import first_of
from lightning_fax._lightning.wrapper import layout_of, unwrapped
from lightning_fax._page import Page
from lightning_fax._reports import Scores
from lightning_fax._scoring.evaluate import scores_of
from lightning_fax._scoring.labels import exposed_labels
from lightning_fax._scoring.runner import running
from lightning_fax.objectives import Objective

_EXAMPLE = "lightning-fax report --config train.yaml --ckpt_path trained.ckpt --out report.html"


class _Report(Assessment):
    def add_own_arguments(self) -> None:
        super().add_own_arguments()
        self.add_own(
            "--split", type=Literal["test", "val"] | None, metavar="test|val", help="Default: test, where there is one."
        )


def main(arguments: Sequence[str]) -> None:
    cli = _Report("report", __doc__, _EXAMPLE, arguments)
    splits = [split for split in ("test", "val") if cli.config["split"] in (None, split) and cli.has(split)]
    with cli.noting_warnings():
        if splits:
            cli.restore(splits[0])
        split, loader = next(((name, found) for name in splits if (found := cli.loader(name)) is not None), ("", None))
        if loader is None:
            raise UsageError(f"There is no {cli.config['split'] or 'test or val'} data. Give the config's `data` some.")
        objective, focusing = cli.objective(loader).bind(_train_counts(cli)), focusing_of(cli.data)
        with running(cli.model, cli.trainer, cli.data) as runner:
            mistakes = WorstMistakes(loader, runner.layout, cli.config["thumbnails"])
            scores = scores_of(runner, loader, objective, runner.layout.class_names, each=mistakes)
            others = {
                view: scored(runner, focusing, loader, objective, view).scores
                for view in VIEWS
                if focusing and view != "full"
            }
            pictures = examples(runner, focusing, loader) if focusing and cli.config["thumbnails"] else {}
    show(scores)
    data = "test data" if split == "test" else "validation data"
    page = Page(
        f"Report on {Path(cli.config['ckpt_path']).name}",
        scores.to_dict(),
        data,
        interval=_interval(objective, scores),
        warnings=[f"Not met: {unmet}."] if (unmet := scores._unmet()) else [],
        thin=scores._thin_support(),
        notes=["If this checkpoint was chosen or tuned on the validation data, these scores are optimistic."]
        * (split == "val"),
        mistakes=mistakes.found(),
        views={view: found.to_dict() for view, found in {"full": scores, **others}.items()} if others else {},
        examples=pictures,
    )
    cli.save_page(page)
    if scores.violation:
        show(f"The floors are not met on the {data}.")
        raise SystemExit(FLOORS_BROKEN)


def _interval(objective: Objective, scores: Scores) -> tuple[float, float]:
    """The bootstrap of `compare`, for one classifier."""
    places = scores.counts.nonzero()
    *groups, labels, predicted = places.repeat_interleave(scores.counts[tuple(places.T)], 0).T.contiguous()
    bound, options = objective.bind(class_names=scores.class_names), dict[str, Any]()
    if scores.group_names:
        bound = bound.bind(group_names=scores.group_names)
        options = {"groups": groups[0], "num_groups": len(scores.group_names)}
    return compared(bound, {"": Trial(predicted, 0)}, labels, len(scores.confusion), **options).intervals[""]


def _train_counts(cli: Assessment) -> Any:
    """Only objectives on head and tail classes need them, and those say so if they are missing."""
    with suppress(Exception):
        dataset = first_of(unwrapped(cli.data).train_dataloader()).dataset
        labels = exposed_labels(dataset, layout_of(cli.data).target_keys[0])
        return None if labels is None else labels.bincount().tolist()
    return None
