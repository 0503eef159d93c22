"""The check of each feature. Every expected value is counted here, from the project's own predictions."""

import copy
import traceback
from typing import Any

import torch
from torch import Tensor

from benchmarks.projects._project import CLASSES, Project, Watch
from lightning_fax import SelMixFineTune
from lightning_fax._util.checks import UsageError


class Wrong(Exception):
    """A feature ran to its end, and its result was not true."""


def outcome_of(project: Project, feature: str) -> dict[str, Any]:
    """Return "works" with the cell's figures, or else "refused", "crashed" or "wrong" with the cause."""
    try:
        return {"outcome": "works", **CHECKS[feature](project)}
    except Wrong as error:
        return {"outcome": "wrong", "cause": str(error)}
    except Exception as error:
        traceback.print_exc()
        outcome = "refused" if isinstance(error, UsageError) else "crashed"
        return {"outcome": outcome, "cause": str(error)}


def _fax(project: Project) -> dict[str, float]:
    before = _mean_recall(_counted(project, project.plain, "shifted"))
    model = project.fit(project.lines["FaX"])
    shortcut = project.shortcut_in(Watch.first_batch)
    _require(bool((shortcut == shortcut[0]).all()), "the first batch still has its tags")
    after = _mean_recall(_counted(project, model, "shifted"))
    _require(after > before, f"it took {before:.2f} to {after:.2f} where the tags are random")

    # A new head must not take the shortcut back.
    _run(project, model, "compare")
    after_compare = _mean_recall(_counted(project, model, "shifted"))
    _require(after_compare > after - 0.05, f"`compare` took {after:.2f} to {after_compare:.2f}")
    return {"before": before, "after": after, "after_compare": after_compare}


def _selmix(project: Project) -> dict[str, float]:
    before = _counted(project, project.plain, "val")
    model = project.fit(project.lines["SelMix"])
    after = _counted(project, model, "val")
    [callback] = [one for one in Watch.trainer.callbacks if isinstance(one, SelMixFineTune)]
    _require_equal("the start", callback.report.start.confusion, before)
    _require_equal("the result", callback.report.best.confusion, after)
    return {"before": _min_recall(before), "after": _min_recall(after)}


def _audit(project: Project) -> dict[str, Any]:
    rows = project.rows["val"]
    is_wrong = project.predict(project.plain, "val") != rows.labels
    found = _run(project, project.plain, "audit")
    _require(found.samples["validation"] == len(rows.labels), f"it read {found.samples}")

    slices = [one for one in found.slices if one.is_group]
    _require(bool(slices), "it missed the group with the misleading tags")
    for one in slices:
        in_class = rows.labels == one.label
        inside = is_wrong[in_class & (rows.tags != rows.labels)].double()
        elsewhere = is_wrong[in_class & (rows.tags == rows.labels)].double()
        reported = torch.tensor([one.size, one.error_rate, one.error_rate_elsewhere])
        counted = torch.tensor([len(inside), float(inside.mean()), float(elsewhere.mean())])
        _require_equal(one.name, reported, counted)
    _require(not found.copies, f"it found {len(found.copies)} copies, and there are none")
    return {
        "slices_checked": len(slices),
        "parts_tried": len(found.parts),
        "suspects": [part.name for part in found.parts if part.suspect],
    }


def _compare(project: Project) -> dict[str, Any]:
    model = copy.deepcopy(project.plain)
    validation = _counted(project, model, "val")
    before = _counted(project, model, "test")
    found = _run(project, model, "compare")
    after = _counted(project, model, "test")
    _require_equal("as_is on validation data", found.validation["as_is"].confusion, validation)
    _require_equal("as_is on test data", found.test["as_is"].confusion, before)
    _require_equal(f"{found.best} on test data", found.test[found.best].confusion, after)

    # The best may be the model as it was, so a new head is tried in any case.
    found.apply(project.module_of(model), "refit")
    refitted = _counted(project, model, "test")
    _require_equal("refit on test data", found.test["refit"].confusion, refitted)
    return {
        "before": _min_recall(before),
        "after": _min_recall(after),
        "best": found.best,
        "methods": list(found.validation),
    }


def _run(project: Project, model: Any, feature: str) -> Any:
    """Run a feature's lines after the project's own script, and return what they name `found`."""
    rows = project.rows["val"]
    sites = ["north" if is_right else "south" for is_right in rows.tags == rows.labels]
    variables = {**project.variables(model), "sites": sites}
    exec("\n".join(project.lines[feature]), variables)
    return variables["found"]


def _counted(project: Project, model: Any, split: str) -> Tensor:
    cells = CLASSES * project.rows[split].labels + project.predict(model, split)
    return cells.bincount(minlength=CLASSES**2).view(CLASSES, CLASSES)


def _mean_recall(confusion: Tensor) -> float:
    return float((confusion.diagonal() / confusion.sum(1)).mean())


def _min_recall(confusion: Tensor) -> float:
    return float((confusion.diagonal() / confusion.sum(1)).min())


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Wrong(otherwise)


def _require_equal(what: str, reported: Tensor, counted: Tensor) -> None:
    is_equal = torch.allclose(reported.double(), counted.double(), rtol=0, atol=1e-6)
    _require(is_equal, f"{what} is {reported.tolist()}, and the count is {counted.tolist()}")


CHECKS = {"FaX": _fax, "SelMix": _selmix, "audit": _audit, "compare": _compare}
