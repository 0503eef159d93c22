"""What the commands that write a page on a checkpoint share, and the objective of those that score it."""

import argparse
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lightning_fax._commands.checkpoint_command import CheckpointCommand
from lightning_fax._commands.provenance import paths_among
from lightning_fax._commands.requirements import Requirement, constrained
from lightning_fax._data import multilabel
from lightning_fax._data.labels import class_names_of
from lightning_fax._data.logits import class_counts, is_counted
from lightning_fax._data.wrapper import layout_of, unwrapped
from lightning_fax._model.reading import training_labels
from lightning_fax._model.runner import running
from lightning_fax._render.page import Page, write
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import atomic_write, check_output
from lightning_fax._util.seeding import seeded
from lightning_fax._util.text import show
from lightning_fax.objectives import CoverageAtLeast, MinHeadTailRecall, Objective
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.objectives._floors import Floor
from lightning_fax.objectives._multilabel import DEFAULT_FOR_MULTILABEL, DEFAULT_OBJECTIVE

REQUIREMENT_MISSED = 3  # the exit status; 1 and 2 are errors


class PageCommand(CheckpointCommand):
    """Adds `--out` and `--thumbnails`."""

    default_page = "report.html"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if check_output(self.config["out"], self.inputs).suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"`--out` is a web page, so {self.config['out']} must end in .html.")

    def add_own_arguments(self) -> None:
        super().add_own_arguments()
        self.add_own(
            "--out",
            default=self.default_page,
            metavar="FILE",
            help=f"The HTML page to write. Default: {self.default_page}.",
        )
        self.add_own(
            "--thumbnails",
            type=bool,
            default=True,
            metavar="false",
            help="Set it to false to leave every image and text of the data off the page.",
        )

    def sources(self) -> dict[str, str]:
        """Return the facts at the top of a page: the files, the model and the data that it describes."""
        sources = {
            "Checkpoint": self.config["ckpt_path"],
            "Config": ", ".join(map(os.path.relpath, self._config_files)),
            "Model": type(self.model).__name__,
            "Data": "" if self.datamodule is None else type(unwrapped(self.data)).__name__,
            **{
                f"Data's {name}": path
                for name, path in paths_among(self.settings_of("data")).items()
            },
        }
        return {label: text for label, text in sources.items() if text}

    def save_page(self, page: Page, cautions: Sequence[str]) -> None:
        facts = {**self.sources(), **page.facts}
        new = [caution for caution in dict.fromkeys(cautions) if caution not in page.warnings]
        with atomic_write(self.config["out"], self.inputs) as draft:
            write(dataclasses.replace(page, facts=facts, warnings=[*page.warnings, *new]), draft)
        show(f"Saved {self.config['out']}")


class Assessment(PageCommand):
    """Adds the objective and its requirements."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._requirements = [
            Requirement.parse(str(text)) for text in _listed(self.config["require"])
        ]
        chosen = self.config_init["objective"] or self.selmix_setting("objective")
        self._unconstrained = as_objective(chosen) if chosen else None

    def add_own_arguments(self) -> None:
        super().add_own_arguments()
        add = self.add_own
        add(
            "--objective",
            type=Objective | Callable[..., Any] | str | None,
            metavar="NAME",
            help="The score to maximise, such as accuracy, min_recall or worst_group. Default: the `selmix` "
            "section's objective, or else mean_recall (macro_f1 with several labels a sample).",
        )
        add(
            "--require",
            action=_Append,
            metavar="REQUIREMENT",
            help='A level that the model must meet, such as "recall[melanoma]>=0.9", "recall>=0.8" (every class), '
            '"recall[cat]@each>=0.8" (every group), "accuracy>=0.7" or "gap(recall[cat])<=0.05". '
            "Repeat it for several. "
            f"If one is missed, the exit status is {REQUIREMENT_MISSED}.",
        )
        add(
            "--confidence",
            type=float | None,
            metavar="LEVEL",
            help="How sure you must be that the requirements hold on new data, such as 0.95. Without it, one that is "
            "just met is missed about half the time.",
        )

    def objective(self, loader: Any) -> Objective:
        names = layout_of(self.data).class_names or class_names_of(
            None, self.data, getattr(loader, "dataset", None)
        )
        floors = [
            requirement.constraint(names, self.config["confidence"])
            for requirement in self._requirements
        ]
        if self.config["confidence"] is not None and not floors:
            raise UsageError(
                "`--confidence` applies to the requirements of `--require`, and there are none."
            )
        objective = constrained(self._unconstrained or self._default_objective(loader), floors)
        return (
            objective.bind(self._train_counts(len(names or ())))
            if _needs_train_counts(objective)
            else objective
        )

    def _default_objective(self, loader: Any) -> str:
        several = multilabel.declared(layout_of(self.data), unwrapped(self.data))
        if several is None and loader is not None and not isinstance(loader, Iterator):
            with seeded(0):
                several = multilabel.look_ahead(layout_of(self.data), loader)[0]
        return DEFAULT_FOR_MULTILABEL if several else DEFAULT_OBJECTIVE

    def _train_counts(self, num_classes: int) -> list[int]:
        """Count the training labels, from the batches if the data set does not show them. The model does not run."""
        held_out = "test" if self._stage == "test" else "val"
        if (loader := self.loader("train")) is None:
            raise UsageError(
                "This objective tells head classes from tail classes by their training counts, and there is no "
                "training data. Add it to the config's `data` section, or list the classes as the objective's `tail`."
            )
        with running(self.model, self.trainer, self.data) as runner:
            labels = training_labels(runner, loader)
            labels = labels[is_counted(labels, runner.ignored_labels)]
        self._set_up(held_out)
        return class_counts(labels, num_classes).tolist()


def _needs_train_counts(part: Any) -> bool:
    """Whether this objective or constraint, or one inside it, tells head from tail by the training counts."""
    if isinstance(part, MinHeadTailRecall):
        return part.tail is None
    if isinstance(part, CoverageAtLeast):
        return part.head_tail
    if isinstance(part, Objective) and not part.bind.__module__.startswith("lightning_fax."):
        return True  # a user's own `bind` may read them
    if isinstance(part, Objective | Floor):
        part = list(vars(part).values())
    return isinstance(part, list | tuple) and any(map(_needs_train_counts, part))


class _Append(argparse.Action):
    """As argparse's "append", but a config may have given one value without a list."""

    def __call__(
        self, parser: Any, namespace: Any, value: Any, option_string: str | None = None
    ) -> None:
        setattr(namespace, self.dest, [*_listed(getattr(namespace, self.dest, None)), value])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
