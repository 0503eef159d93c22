"""Several ways to a classifier, side by side."""

import csv
import html
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_fax._analysis.head_weights import HeadWeights
from lightning_fax._analysis.reports import Scores, accuracy_of
from lightning_fax._analysis.splits import Splits
from lightning_fax._core.checks import UsageError, choice, format_version
from lightning_fax._core.files import AnyPath, atomic_write, csv_text
from lightning_fax._core.tables import plain, table
from lightning_fax._render.page import Page, Remedies, write

_FORMAT_VERSION = 3


class Fit(NamedTuple):
    """What a remedy made: its final head, and each validation row's logits from a head that never used that row."""

    head: HeadWeights
    out_of_fold: Tensor


@dataclass(frozen=True)
class Comparison:
    """What ``compare`` or ``compare_focus`` found. It prints as a table, whose first row is the reference.

    Attributes:
        validation: Each method's scores on validation data that it did not learn from.
        test: Each method's scores on test data, where there is some. They never influence ``best``.
        best: The method with the highest validation value, of those that meet the floors or else come nearest.
            Of equals, it is the most accurate.
        estimate: The objective to expect from ``best`` on new data. It allows for the luck in picking the best of
            several. A comparison that was stored without one has None.
        tied: The other methods that a paired bootstrap cannot tell from the best, at 95%.
        intervals: The 95% interval of each validation value.
        floors_met: Whether each method's final model meets the floors on the validation data. Empty without floors.
        seconds: What each method took.
        view: The view of the data that the scores describe, where a focus gives several.
        views: For each other view, each method's validation scores.
        notes: What else to know, such as a method that was left out.
        offsets: For each method that only adds a number to each class's logit, those numbers.
    """

    validation: dict[str, Scores]
    test: dict[str, Scores]
    best: str
    tied: tuple[str, ...]
    intervals: dict[str, tuple[float, float]]
    floors_met: dict[str, bool]
    seconds: dict[str, float] = field(compare=False)
    view: str | None = None
    views: dict[str, dict[str, Scores]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    offsets: dict[str, tuple[float, ...]] = field(default_factory=dict)
    estimate: float | None = field(default=None, kw_only=True)
    _apply: Callable[[nn.Module, str], None] | None = field(default=None, compare=False)
    _fits: Mapping[str, Fit] | None = field(default=None, compare=False, kw_only=True)
    _splits: Splits | None = field(default=None, compare=False, kw_only=True)
    _test_interval: tuple[float, float] | None = field(default=None, compare=False, kw_only=True)

    def apply(self, model: nn.Module, method: str | None = None) -> None:
        """Change ``model`` in place into what ``method`` made of it, by default the best.

        After ``compare``, only the head changes. The model then predicts some validation batches, and if it departs
        from what was scored, it is restored and an error says so.
        """
        if method is not None and method not in self.validation:
            method = choice("method", method, self.validation)
        if self._apply is None:
            raise UsageError(
                "A saved or pickled Comparison holds scores and no weights. Call `apply` on the one that `compare` "
                "returned, and save the model."
            )
        self._apply(model, self.best if method is None else method)

    def save(self, path: AnyPath) -> None:
        """Write a page to an ``.html`` file, everything to a ``.json`` file, or a row a method to a ``.csv`` file."""
        writers = {".html": self._write_html, ".json": self._write_json, ".csv": self._write_csv}
        if (suffix := Path(path).suffix.lower()) not in writers:
            raise UsageError(f"The suffix gives the format, so {path} must end in one of {', '.join(writers)}.")
        with atomic_write(path) as draft:
            writers[suffix](draft)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values, fit for JSON."""

        def stored(scores: Mapping[str, Scores]) -> dict[str, Any]:
            return {name: entry.to_dict() for name, entry in scores.items()}

        return {
            "format_version": _FORMAT_VERSION,
            "best": self.best,
            "estimate": self.estimate,
            "tied": list(self.tied),
            "intervals": {name: list(ends) for name, ends in self.intervals.items()},
            "floors_met": dict(self.floors_met),
            "seconds": dict(self.seconds),
            "notes": list(self.notes),
            "offsets": {name: list(values) for name, values in self.offsets.items()},
            "view": self.view,
            "validation": stored(self.validation),
            "test": stored(self.test),
            "views": {view: stored(scores) for view, scores in self.views.items()},
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Comparison":
        """Open what ``to_dict`` returned. It has the scores, and no weights to ``apply``."""
        format_version("Comparison", stored, _FORMAT_VERSION)

        def opened(scores: Mapping[str, Any]) -> dict[str, Scores]:
            return {name: Scores.from_dict(entry) for name, entry in scores.items()}

        return cls(
            opened(stored["validation"]),
            opened(stored["test"]),
            stored["best"],
            tuple(stored["tied"]),
            {name: (low, high) for name, (low, high) in stored["intervals"].items()},
            dict(stored["floors_met"]),
            dict(stored["seconds"]),
            stored["view"],
            {view: opened(scores) for view, scores in stored["views"].items()},
            tuple(stored["notes"]),
            {name: tuple(values) for name, values in stored["offsets"].items()},
            estimate=stored.get("estimate"),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_apply": None, "_fits": None, "_splits": None}  # they hold a Trainer and the data

    def __repr__(self) -> str:
        return "\n".join([self._title(), table(*self._table()), *self._remarks()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str], style: str = "") -> str:
            return f"<tr{style}>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        header, rows = self._table()
        body = (
            row("td", cells, ' style="font-weight: bold"' * (name == self.best))
            for name, cells in zip(self.validation, rows, strict=True)
        )
        title, *remarks = (f"<p>{html.escape(line)}</p>" for line in (self._title(), *self._remarks()))
        return (  # the classes keep a notebook from reading dollar signs as mathematics
            f'<div class="tex2jax_ignore mathjax_ignore">{title}<table><thead>{row("th", header)}</thead>'
            f"<tbody>{''.join(body)}</tbody></table>{''.join(remarks)}</div>"
        )

    def _title(self) -> str:
        best = self.validation[self.best]
        view = "" if self.view is None else f", {self.view} view"
        return f"{plain(best.objective, 60)} on validation data{view}: {plain(self.best, 48)} is best"

    def _table(self) -> tuple[list[str], list[list[str]]]:
        header = ["method", self.view or "objective", "95% interval", *self.views]
        header += [*self._others(self.best), *["floors"] * bool(self.floors_met), *["test"] * bool(self.test)]
        rows = []
        for name, scores in self.validation.items():
            cells = [plain(name, 48), f"{scores.value:.3f}", "{:.3f} to {:.3f}".format(*self.intervals[name])]
            cells += [f"{view[name].value:.3f}" if name in view else "-" for view in self.views.values()]
            cells += [f"{figure:.3f}" for figure in self._others(name).values()]
            if self.floors_met:
                cells.append("BROKEN" if not self.floors_met[name] else "only as tuned" if scores.violation else "met")
            if self.test:
                cells.append(f"{self.test[name].value:.3f}" if name in self.test else "-")
            verdict = "best" if name == self.best else "tied" if name in self.tied else ""
            rows.append([*cells, f"{self.seconds[name]:.1f}", verdict])
        return [*header, "seconds", ""], rows

    def _others(self, name: str) -> dict[str, float]:
        figures = _figures(self.validation[name])
        worst = {"worst class": figures["min_recall"], "worst cell": figures.get("min_cell_recall")}
        return {"accuracy": figures["accuracy"], **{key: figure for key, figure in worst.items() if figure is not None}}

    def _remarks(self) -> list[str]:
        best, lines = self.validation[self.best], []
        if self.tied:
            names = ", ".join(plain(name, 48) for name in self.tied)
            lines.append(f"This data cannot tell {names} from {plain(self.best, 48)} (paired bootstrap, 95%).")
        if (reference := next(iter(self.validation))) != self.best:
            lines.append(f"Against {plain(reference, 48)}: {_changes(self.validation[reference], best)}.")
            lines += self._given_up()[:1]
        if self.floors_met:
            lines.append(self._floors())
        return [*lines, *self.notes, *filter(None, [best._thin_support()])]

    def _given_up(self) -> list[str]:
        """Test data may show a class that the validation data lacks."""
        reference = next(iter(self.validation))
        splits = (split for split in (self.validation, self.test) if {self.best, reference} <= split.keys())
        return [text for split in splits if (text := split[self.best]._given_up(split[reference]))]

    def _floors(self) -> str:
        """The verdict is on the final model. The figures are from rows that it never saw, and may disagree."""
        unseen = {"On unseen validation rows": self.validation, "On the test data": self.test}
        found = {where: scores[self.best] for where, scores in unseen.items() if self.best in scores}
        if not self.floors_met[self.best]:
            verdict = "No method meets the floors, and the best is the nearest."
        elif self.validation[self.best].violation:
            verdict = "The final model meets the floors on the rows that it was tuned on, but may miss them on others."
        elif any(scores.violation for scores in found.values()):
            verdict = "The floors are met on the validation data, but not on the test data."
        else:
            verdict = "The floors are met on the validation data; one that is just met is missed half the time later."
        tightest = {where: min(s.constraints, key=lambda c: c.slack) for where, s in found.items() if s.constraints}
        return verdict + "".join(
            f" {where}, {plain(check.name, 80)} is {check._shown(3)} "
            f"({'ceiling' if check.at_most else 'floor'} {check.floor:.3f}, {'met' if check.met else 'BROKEN'})."
            for where, check in tightest.items()
        )

    def _floors_warning(self) -> str | None:
        if not self.floors_met.get(self.best, True):
            return "No method meets the floors. This one is the nearest."
        unseen = {"on unseen validation rows": self.validation[self.best], "on the test data": self.test.get(self.best)}
        broken = [f"{where}, {scores._unmet()}" for where, scores in unseen.items() if scores and scores.violation]
        if not broken:
            return None
        met = "The floors are met on the validation rows that this model was tuned or chosen on"
        return f"{met}. But {'; and '.join(broken)}."

    def _as_page(self) -> Page:
        """The table, and the best method in detail: on test data, where there is some."""
        split, found = ("test", self.test) if self.best in self.test else ("validation", self.validation)
        best, reference = found[self.best], next(iter(self.validation))
        before = None if reference == self.best else found.get(reference)
        unmet = self._floors_warning()
        thin = self.validation[self.best]._thin_support()
        shown = (thin, *self._given_up())
        remarks = [remark for remark in self._remarks() if remark not in shown]
        return Page(
            f"Best for {plain(best.objective, 60)}: {plain(self.best, 48)}",
            best.to_dict(),
            f"{split} data{f' in its {self.view} view' if self.view and split == 'validation' else ''}",
            before=before.to_dict() if before else None,
            interval=self.intervals[self.best] if split == "validation" else None,
            facts={"Before": reference} if before else {},
            warnings=[warning for warning in (unmet, before and best._given_up(before)) if warning],
            thin=best._thin_support(),
            remedies=Remedies(self.to_dict(), *self._table(), remarks),
            views={view: scores[self.best].to_dict() for view, scores in self._all_views().items()},
        )

    def _all_views(self) -> dict[str, dict[str, Scores]]:
        return {**self.views, self.view: self.validation} if self.view and self.views else {}

    def _write_html(self, path: Path) -> None:
        write(self._as_page(), path)

    def _write_json(self, path: Path) -> None:
        path.write_text(json.dumps(self.to_dict(), allow_nan=False), "utf-8")

    def _write_csv(self, path: Path) -> None:
        splits = {"validation": self.validation, "test": self.test, **self.views}
        rows = [
            {
                "method": csv_text(name),
                "objective": csv_text(scores.objective),
                "view": self.view,
                "best": name == self.best,
                "tied": name in self.tied,
                "floors_met": self.floors_met.get(name),
                "seconds": self.seconds[name],
                **dict(zip(("validation_low", "validation_high"), self.intervals[name], strict=True)),
                **{
                    f"{split}_{key}": figure
                    for split, found in splits.items()
                    if name in found
                    for key, figure in _figures(found[name]).items()
                },
                "worst_class": csv_text(scores._name(int(scores.recall.nan_to_num(2).argmin()))),
            }
            for name, scores in self.validation.items()
        ]
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            writer.writeheader()
            writer.writerows(rows)


def _figures(scores: Scores) -> dict[str, float]:
    cells = [cell.recall for cell in scores._cell_recalls()]
    return {
        "value": scores.value,
        "violation": scores.violation,
        "accuracy": accuracy_of(scores),
        "mean_recall": float(scores.recall.nanmean()),
        "min_recall": float(scores.recall.nan_to_num(1).min()),
        **({"min_cell_recall": min(cells)} if cells else {}),
    }


def _changes(before: Scores, after: Scores) -> str:
    """What the pick gains, and what it costs."""
    old, new = _figures(before), _figures(after)
    parts = [f"{key.replace('_', ' ')} {old[key]:.3f} -> {new[key]:.3f}" for key in list(new)[2:] if key in old]
    falls = (before.recall - after.recall).nan_to_num()
    if falls.max() > 0:
        k = int(falls.argmax())
        parts.append(
            f"recall falls most for {plain(after._name(k), 28)}, {before.recall[k]:.3f} -> {after.recall[k]:.3f}"
        )
    return "; ".join(parts)
