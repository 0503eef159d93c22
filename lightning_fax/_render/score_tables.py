"""Scores as tables of text: classes, groups, cells and floors."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_fax._util.text import short_names, table
from lightning_fax.objectives._checks import DEFAULT_CONFIDENCE, FloorCheck

if TYPE_CHECKING:
    from lightning_fax._scoring.scores import Scores

_ROWS = 20


def printed(
    title: str,
    scores: "Scores",
    columns: Mapping[str, Sequence[str]],
    stages: Mapping[str, "Scores"],
) -> str:
    """``stages`` holds the scores that the tables of groups set side by side; the last is ``scores``."""
    size, support = len(scores.confusion), (scores.support // scores._runs).tolist()
    shown = (
        range(size)
        if size <= _ROWS
        else scores.recall.nan_to_num(2).argsort(stable=True)[:_ROWS].tolist()
    )
    names = short_names([scores._name(k) for k in range(len(support))], 28)
    rows = [
        [names[k], *(column[k] for column in columns.values()), str(support[k])] for k in shown
    ]
    one, many = ("label", "labels") if scores.multilabel else ("class", "classes")
    lines = [title, table([one, *columns, "support"], rows)]
    if size > _ROWS:
        lines.append(
            f"These are the {_ROWS} lowest recalls of {size} {many}; `to_dict()` has them all."
        )
    lines.append(
        f"mean recall {scores.recall.nanmean():.3f}, min recall {scores.recall.nan_to_num(1).min():.3f}, "
        + ", ".join(f"{name} {value:.3f}" for name, value in overall(scores).items())
    )
    if scores.group_names:
        stages = {
            stage: part for stage, part in stages.items() if part.group_names == scores.group_names
        }
        lines += [_group_table(scores, stages), _cell_table(scores, stages)]
    if scores.constraints:
        lines.append(_constraint_table(scores.constraints))
    if thin := scores._thin_support():
        lines.append(f"Warning: {thin}")
    return "\n".join(lines)


def overall(scores: "Scores") -> dict[str, float]:
    """Return the figures that sum up all classes or labels, by the names that they are shown under."""
    if scores.multilabel:
        return {name.replace("_f1", " F1"): value for name, value in scores._label_means.items()}
    return {"accuracy": scores.accuracy}


def _group_table(scores: "Scores", stages: Mapping[str, "Scores"]) -> str:
    names, sizes = short_names(scores.group_names or (), 28), scores._by_group.sizes
    values = torch.tensor([part._group_values for part in stages.values()], dtype=torch.float64)
    accuracy, present = scores._by_group.accuracy, sizes.nonzero()[:, 0]
    shown = (
        present
        if len(present) <= _ROWS
        else present[values[-1, present].argsort(stable=True)[:_ROWS]]
    )
    rows = [
        [
            names[g],
            *numbers(values[:, g]),
            f"{accuracy[g]:.3f}",
            str(int(sizes[g]) // scores._runs),
        ]
        for g in shown
    ]
    text = table(
        ["group", *(f"objective {stage}".strip() for stage in stages), "accuracy", "support"], rows
    )
    return text + (
        f"\nThese are the {_ROWS} lowest of {len(present)} groups." if len(present) > _ROWS else ""
    )


def _cell_table(scores: "Scores", stages: Mapping[str, "Scores"]) -> str:
    cells, groups = scores._cell_recalls(), short_names(scores.group_names or (), 22)
    names = short_names([scores._name(k) for k in range(len(scores.confusion))], 22)
    by_class = sorted(cells, key=lambda cell: cell.label)
    shown = (
        by_class if len(cells) <= _ROWS else sorted(cells, key=lambda cell: cell.recall)[:_ROWS]
    )
    recalls = torch.stack(
        [part._by_group.hits.double() / part._by_group.support for part in stages.values()]
    )
    rows = [
        [
            f"{names[cell.label]} in {groups[cell.group_index]}",
            *numbers(recalls[:, cell.group_index, cell.label]),
            *intervals(torch.tensor([cell.interval])),
            str(cell.support),
        ]
        for cell in shown
    ]
    text = table(
        ["cell", *(f"recall {stage}".strip() for stage in stages), "95% interval", "support"], rows
    )
    return text + (
        f"\nThese are the {_ROWS} lowest recalls of {len(cells)} cells."
        if len(cells) > _ROWS
        else ""
    )


def _constraint_table(checks: Sequence[FloorCheck]) -> str:
    order = {"missed": 0, "not confirmed": 1, "holds": 2}
    tightest = sorted(checks, key=lambda check: (order[check.verdict], check.slack))[:_ROWS]
    rows = [
        [
            check.subject,
            f"{'at most' if check.at_most else 'at least'} {check.floor:.4f}",
            check._shown(),
            "-"
            if check.bound is None
            else f"{check.bound:.4f} ({100 * (check.confidence or DEFAULT_CONFIDENCE):g}%)",
            check.verdict,
        ]
        for check in tightest
    ]
    lines = [table(["requirement", "level", "observed", "bound", "verdict"], rows)]
    if len(checks) > _ROWS:
        totals = ", ".join(
            f"{verdict}: {sum(check.verdict == verdict for check in checks)}" for verdict in order
        )
        lines.append(f"These are the {_ROWS} tightest of {len(checks)} requirements ({totals}).")
    if needed := [check.rows_needed for check in checks if check.verdict == "not confirmed"]:
        lines.append(
            '"Not confirmed" means that the level is met on this data, but within the noise.'
        )
        if all(needed):
            lines.append(
                f"At the same observed values, about {max(filter(None, needed)):,} rows in all would confirm it."
            )
    return "\n".join(lines)


def numbers(values: Tensor) -> list[str]:
    return ["-" if math.isnan(value) else f"{value:.3f}" for value in values.tolist()]


def intervals(bounds: Tensor) -> list[str]:
    return [f"{low:.2f} to {high:.2f}" for low, high in bounds.tolist()]
