"""Every stored format, and its migrations.

What we store is a dict of tensors and plain values with a ``format_version``. ``stamped`` adds that number, and
``migrated`` brings a dict of any release to today's form, so no other module knows of earlier ones. To change a format,
raise ``FORMAT_VERSION``, add a migration, and add files of the last release to ``tests/stored/``.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import AnyPath, atomic_write

FORMAT_VERSION = 4

State = dict[str, Any]

# What held up to version 3, where a checkpoint or a run's saved config does not say otherwise.
EARLIER_IMAGE_DEFAULTS = {"resize": "crop", "flip": True, "stable_split": False}


def stamped(state: Mapping[str, Any]) -> State:
    """Return ``state`` with today's format version."""
    return {"format_version": FORMAT_VERSION, **state}


def migrated(kind: str, stored: Mapping[str, Any]) -> State:
    """Return what some release stored, in today's form and without its version.

    Args:
        kind: The public name of what stored it, such as "Scores" or "AlphaScheduler".
        stored: The stored dict. Results that it holds in turn are migrated when they are opened.

    Raises:
        UsageError: If a later release wrote it.
    """
    state = dict(stored)
    version = state.pop("format_version", None)
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise UsageError(
            f"The stored state of {kind} has format version {version!r}, and this release reads "
            f"up to {FORMAT_VERSION}. Upgrade lightning_fax to open it."
        )
    if version < 4 and kind in _TO_VERSION_4:
        state = _TO_VERSION_4[kind](state)
    return state


def save(path: AnyPath, writers: Mapping[str, Callable[[], str]]) -> None:
    """Write a result as text. ``writers`` gives that text for each suffix that the result can have."""
    suffix = Path(path).suffix.lower()
    if suffix not in writers:
        raise UsageError(
            f"The suffix gives the format, so {path} must end in {' or '.join(writers)}."
        )
    text = writers[suffix]()
    with atomic_write(path) as draft:
        # A file name that is not valid Unicode is written as its escape.
        draft.write_text(text, "utf-8", "backslashreplace", newline="")


def as_json(state: Mapping[str, Any]) -> str:
    return json.dumps(state, allow_nan=False)


def as_format_3(state: State) -> State:
    """Stamp the attributes of an old pickle as format 3, the last whose pickles held no version."""
    return {**state, "format_version": 3}


def group_key_in(name: str) -> str | tuple[str, ...]:
    """Return a group as format 3 named it, which wrote a combination as the text 'groups ["a", "b"]'."""
    if name.startswith("groups ["):
        return tuple(json.loads(name.removeprefix("groups ")))
    return name


def _adding(**defaults: Any) -> Callable[[State], State]:
    """Return the migration that fills in the entries which earlier versions may lack."""
    return lambda state: defaults | state


def _scores(state: State) -> State:
    state = {
        # Version 2 added groups.
        "group_names": None,
        "group_counts": None,
        "group_values": [],
        # Version 3 added units, seeds and overlapping groups.
        "design_effects": None,
        "runs": 1,
        "combination_counts": None,
        # Version 4 added the rows that the model has learned from.
        "held_out": None,
        **state,
    }
    names = state.pop("combination_names", None)
    state["combinations"] = names and [group_key_in(name) for name in names]
    state["constraints"] = list(map(_check, state["constraints"]))
    return state


def _check(state: State) -> State:
    # Versions 1 and 2 have only the number that the name describes, and no interval.
    name = state["name"]
    names_a_bound = name.endswith("%)") and " (low end, " in name
    return {
        "at_most": False,
        "observed": state["value"],
        "interval": None,
        "confidence": None,
        "rows_needed": None,
        "label": None,
        "on_test_data": False,
        **state,
        "has_samples": not name.endswith(" (no samples)"),
        "observed_is_bound": names_a_bound and state.get("interval") is None,
    }


def _comparison(state: State) -> State:
    # Versions 1 and 2 say only whether the requirements were met.
    met = state["floors_met"]
    verdicts = {name: "not confirmed" if met[name] else "missed" for name in met}
    state = {"estimate": None, "refer": 0.0, "final": None, "details": {}, **state}
    state["verdicts"] = state.get("verdicts") or verdicts
    final = state.pop("final")
    if final:
        final = stamped(migrated("Scores", final))
        checks = state["validation"][state["best"]]["constraints"]
        verdicts = _verdicts_of_version_3(checks, final["constraints"])
        state["details"] = {**state["details"], "final": final, "requirements": verdicts}
    return state


def _verdicts_of_version_3(unseen: list[State], final: list[State]) -> dict[str, str]:
    """Return each requirement's verdict, which was the worse of that on the final model and on unseen rows."""
    verdicts = {check["subject"]: check["verdict"] for check in final}
    for check in unseen:
        low, high = check["interval"] or (-math.inf, math.inf)
        is_refuted = low > check["floor"] if check["at_most"] else high < check["floor"]
        agrees = (
            check["verdict"] != "missed" if check["confidence"] else check["verdict"] == "holds"
        )
        if is_refuted:
            verdicts[check["subject"]] = "missed"
        elif not agrees and verdicts.get(check["subject"]) == "holds":
            verdicts[check["subject"]] = "not confirmed"
    return verdicts


def _rule(state: State) -> State:
    # Version 3 added several labels a sample. With one class, the rule told a softmax by the batch.
    state = {"multilabel": False, "columns": [], "model": {}, "outputs": None, **state}
    state["familiarity"] = None
    probabilities = state.pop("takes_probabilities", False)
    if state["multilabel"] or state["takes"] == "features":
        state["outputs"] = {"probabilities": probabilities}
    return state


_TO_VERSION_4: dict[str, Callable[[State], State]] = {
    "Scores": _scores,
    "Report": _adding(offsets=None, notes=[], view=None),
    "Comparison": _comparison,
    "Rule": _rule,
    "Audit": _adding(scores={}, shift=None),
    "SelMixFineTune": _adding(
        result=None, start_weights=None, final_weights=None, held_out={}, earlier_tunings=0
    ),
    "ImageData": _adding(contents=None, **EARLIER_IMAGE_DEFAULTS),
    "ImageClassifier": _adding(
        resize="crop", image_size=None, multilabel=False, pretrained=None, own_forward=False
    ),
}
