"""The result of ``audit``."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_fax import _stored
from lightning_fax._audit.findings import Copy, Example, Part, Slice, SuspectLabel
from lightning_fax._audit.shift_findings import Difference, Shift
from lightning_fax._util.files import AnyPath
from lightning_fax.focus import Compose, Swapped

_FINDINGS = {"parts": Part, "slices": Slice, "suspect_labels": SuspectLabel, "copies": Copy}


@dataclass(frozen=True, repr=False)
class Audit:
    """What ``audit`` found. Print it for a summary, or save it as a page with examples.

    Attributes:
        parts: The parts of the inputs whose pull was measured. The suspect ones come first, and the strongest first
            among those. Each has ``name``, ``pull``, ``interval``, ``suspect`` and a ``focus`` for ``FaXDataModule``.
        slices: Subsets of a class on which the model fails more often than chance explains, with the largest effect
            first. Each has ``name``, ``label``, ``size``, ``error_rate`` and ``error_rate_elsewhere``.
        suspect_labels: Samples whose label is probably wrong, likeliest first. Each has ``split``, ``index``,
            ``given``, ``suggested`` and ``file``.
        copies: Held-out samples with a near copy in another split, closest first. Each has ``split``, ``index``,
            ``other_split``, ``other_index`` and ``similarity``.
        class_names: The name of each class. The findings give classes by their index into this list. With several
            labels a sample, it has the labels, then "not" and each label, and last "no label".
        samples: How many samples of each split were read.
        tried: What was checked, in sentences.
        notes: Which checks were left out or limited, and why.
        altered_rows: On how many altered samples the model was run.
        batch_keys: The ``input_key`` and ``target_key`` that were given, which FaX then needs too.
        scores: For "train", "validation", "test" and "new", as far as they have labels, a dict of the model's
            "accuracy", "mean_recall" and "roc_auc".
        shift: How ``new_data`` compares with the validation data, or None if there was none. It has ``differs``,
            ``auc``, ``p_value``, ``unfamiliar_share``, and the ``parts`` that differ, each with a ``name``.

    Examples:
        >>> stored = Audit([], [], [], [], class_names=["cat", "dog"], samples={"validation": 80}).to_dict()
        >>> Audit.from_dict(stored).class_names
        ['cat', 'dog']
    """

    parts: list[Part]
    slices: list[Slice]
    suspect_labels: list[SuspectLabel]
    copies: list[Copy]
    class_names: list[str]
    samples: dict[str, int]
    tried: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    altered_rows: int = 0
    batch_keys: dict[str, int | str] = field(default_factory=dict)
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    shift: Shift | None = None

    @property
    def focus(self) -> Swapped | None:
        """One focus that swaps all the suspect parts between training samples, or None if no part is suspect.

        Raises:
            ValueError: If the audit was read from JSON, and a suspect part is a function of your own.
        """
        hidden = [part.focus.focus for part in self.parts if part.suspect]
        if not hidden:
            return None
        return Swapped(hidden[0] if len(hidden) == 1 else Compose(hidden))

    def __repr__(self) -> str:
        from lightning_fax._render import audit as render

        return render.text(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the audit as plain values that JSON can hold, with a ``format_version``."""
        # A round trip through JSON turns every tuple into a list.
        return _stored.stamped(json.loads(json.dumps(dataclasses.asdict(self))))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Audit":
        """Rebuild an audit from what ``to_dict`` returned, or from a saved JSON file's content.

        Raises:
            ValueError: If a later release wrote it.
        """
        state = _stored.migrated("Audit", stored)
        for name, kind in _FINDINGS.items():
            state[name] = [_rebuilt(kind, finding) for finding in state[name]]
        if shift := state["shift"]:
            parts = [_rebuilt(Difference, part) for part in shift["parts"]]
            state["shift"] = _rebuilt(Shift, shift | {"parts": parts})
        return cls(**{entry.name: state[entry.name] for entry in dataclasses.fields(cls)})

    def __getstate__(self) -> dict[str, Any]:
        # The focus of a user's own part has no config to be built from, but a pickle can hold it.
        own = [None if part.config else vars(part).get("focus") for part in self.parts]
        return self.to_dict() | {"own_focuses": own}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(vars(self.from_dict(state)))
        for part, focus in zip(self.parts, state["own_focuses"], strict=True):
            if focus is not None:
                vars(part)["focus"] = focus

    def save(self, path: AnyPath) -> None:
        """Write the audit to a file, whose suffix decides what it holds.

        Args:
            path: Ends in ".html" for the page, ".json" for ``to_dict()``, or ".csv" for the suspect labels. The page
                and the JSON file contain some of your images or texts, unless the audit had ``examples=False``.

        Raises:
            ValueError: If the suffix is another, or the file cannot be written there.
        """
        from lightning_fax._render import audit as render

        writers = {
            ".html": lambda: render.html(self),
            ".json": lambda: _stored.as_json(self.to_dict()),
            ".csv": lambda: render.labels_csv(self),
        }
        _stored.save(path, writers)


def _rebuilt(kind: Any, stored: Mapping[str, Any]) -> Any:
    """Return the finding or the example that was stored as a dict."""
    return kind(**{name: _restored(value) for name, value in stored.items()})


def _restored(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_restored, value))
    is_example = isinstance(value, dict) and "caption" in value
    return _rebuilt(Example, value) if is_example else value
