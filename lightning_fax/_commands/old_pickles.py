"""Reading the pickles of earlier releases, which name modules that have moved and attributes that have changed.

Only `lightning-fax upgrade` uses this. Each object is rebuilt from the attributes that the pickle holds.
"""

import pickle
from collections.abc import Callable
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from lightning_fax import (
    AlphaScheduler,
    Audit,
    Comparison,
    Outputs,
    Report,
    Rule,
    Scores,
    SelMixFineTune,
)
from lightning_fax._data.groups import Groups
from lightning_fax._data.wrapper import Wrapper
from lightning_fax._fax.view_scores import Reliance, ViewDetails, ViewScores
from lightning_fax._stored import State, as_format_3, group_key_in, migrated
from lightning_fax._util.checks import UsageError
from lightning_fax.recipes._image_data import ImageData

# Where each class is now, by its old module and its name. Classes of other private modules are no stored format.
_MOVED = {
    "_analysis.audit.findings": "_audit.findings",
    "_analysis.audit.result": "_audit.result",
    "_analysis.comparison": "_compare.comparison",
    "_analysis.metric": "_scoring.metric",
    "_analysis.outputs": "_data.outputs",
    "_analysis.reports.Report": "_scoring.report",
    "_analysis.reports": "_scoring.scores",
    "_analysis.rule": "_compare.rule",
    "_comparison": "_compare.comparison",
    "_fax.leaning": "_fax.view_scores",
    "_metric": "_scoring.metric",
    "_reports.Report": "_scoring.report",
    "_reports": "_scoring.scores",
    "objectives._base.FloorCheck": "objectives._checks",
}

# The attributes that a class has gained, with the values that its older objects behaved as if they had.
_GAINED: dict[str, State] = {
    "Classifier": {"multilabel": False},
    "ObjectiveMetric": {"_groups": None, "_multilabel": False},
    "Floor": {"groups": None},
    "Hide": {"positions": (), "border": 0},
    "ImageNetwork": {"_usual_size": 224},
    "MacroFBeta": {"classes": None},
}


class OldUnpickler(pickle.Unpickler):
    """Loads a pickle of any release as today's objects."""

    def find_class(self, module: str, name: str) -> Any:
        package, _, inner = module.partition(".")
        if package != "lightning_fax" or not inner:
            return super().find_class(module, name)
        inner = _MOVED.get(f"{inner}.{name}") or _MOVED.get(inner, inner)
        try:
            found = resolve_name(f"lightning_fax.{inner}:{name}")
        except (ImportError, AttributeError):
            found = None
        if not isinstance(found, type) and found is not None:
            return found
        if found is None or issubclass(
            found, AlphaScheduler | SelMixFineTune | Wrapper | ImageData
        ):
            raise UsageError(
                f"This file holds a {name}. A pickled callback, wrapper or DataModule only serves "
                "to start a process, and cannot be upgraded. Resume from the run's checkpoint "
                "and config, which open as they are."
            )
        return _stand_in(found)


def _stand_in(kind: Any) -> type:
    """Return a subclass whose objects take their old attributes, and then become objects of ``kind``."""
    gained = {
        key: value for base in kind.mro() for key, value in _GAINED.get(base.__name__, {}).items()
    }
    if kind is Reliance:  # it was pickled as a tuple
        return type(kind.__name__, (), {"__new__": lambda _, *values: Reliance(*values)})
    if kind not in _REBUILDERS and not gained:
        return kind

    def set_state(instance: Any, attributes: State) -> None:
        object.__setattr__(instance, "__class__", kind)
        if kind in _REBUILDERS:
            _REBUILDERS[kind](instance, attributes)
        elif hasattr(instance, "__setstate__"):
            instance.__setstate__(gained | attributes)
        else:
            vars(instance).update(gained | attributes)

    return type(kind.__name__, (kind,), {"__setstate__": set_state})


def _scores(scores: Scores, old: State) -> None:
    names, counts = old.get("_combinations") or (None, None)
    stored = {
        **old,
        "constraints": [vars(check) for check in old["constraints"]],
        "group_counts": old.get("_cells"),
        "group_values": old.get("_group_values", ()),
        "design_effects": old.get("_design_effects"),
        "runs": old.get("_runs", 1),
        "combination_names": names,
        "combination_counts": counts,
    }
    scores.__setstate__(as_format_3(stored))


def _report(report: Report, old: State) -> None:
    scores = {name: old[name].to_dict() for name in ("start", "best")}
    report.__setstate__(as_format_3(old | scores))


def _comparison(comparison: Comparison, old: State) -> None:
    def dicts(scores: dict[str, Scores]) -> State:
        return {name: entry.to_dict() for name, entry in scores.items()}

    stored = {
        **old,
        "validation": dicts(old["validation"]),
        "test": dicts(old["test"]),
        "views": {view: dicts(scores) for view, scores in old["views"].items()},
        "final": old.get("_final") and old["_final"].to_dict(),
        "details": old.get("_details", {}),
    }
    comparison.__setstate__(as_format_3(stored))


def _rule(rule: Rule, old: State) -> None:
    stored = {
        **old["about"],
        **{name.removeprefix("_"): value for name, value in old.items()},
        "kind": "lightning_fax.Rule",
        "weight": old["_weight"].tolist(),
        "bias": old["_bias"].tolist(),
        "calibration": {
            "scale": old["_calibration_scale"],
            "bias": old["_calibration_bias"].tolist(),
        },
    }
    rule.__setstate__(as_format_3(stored))


def _view_scores(views: ViewScores, old: State) -> None:
    if (
        "_changed" not in old
    ):  # this class has kept its module, so the pickle may be of this release
        views.__setstate__(old)
        return
    reliance = dict(old.get("_reliance", {}))
    if "_reliance" not in old and "full" in views:
        # All samples count, since the pickle does not say which ones a view alters.
        before = views["full"].confusion.sum(0).double()
        for view, changed in old["_changed"].items():
            after = views[view].confusion.sum(0).double()
            same_by_chance = float(before @ after / before.sum() / after.sum())
            reliance[view] = Reliance(int(before.sum()), changed, 1 - same_by_chance)
    views.details = ViewDetails(old["_changed"], reliance)


def _outputs(outputs: Outputs, old: State) -> None:
    Outputs.__init__(
        outputs,
        old["labels"],
        logits=old["logits"],
        features=old["features"],
        keep_together=old["keep_together"],
        multilabel=getattr(old["labels"], "ndim", 1) == 2,
    )
    outputs.logit_names = tuple(old["_logit_names"])
    outputs.label_names = tuple(old["_label_names"] or ())
    if old["groups"]:
        keys = [group_key_in(name) for name in old["groups"]]
        outputs.targets = replace(outputs.targets, groups=Groups.of(keys))


_REBUILDERS: dict[type, Callable[[Any, State], None]] = {
    Audit: lambda audit, old: vars(audit).update(migrated("Audit", as_format_3(old))),
    Comparison: _comparison,
    Outputs: _outputs,
    Report: _report,
    Rule: _rule,
    Scores: _scores,
    ViewScores: _view_scores,
}
