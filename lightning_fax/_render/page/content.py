"""What a page can show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Stored = Mapping[str, Any]  # what a `to_dict` returns


@dataclass(frozen=True)
class Mistake:
    """A wrong prediction. ``source`` tells the reader where to find the sample, and ``picture`` is a data URL.

    With several labels a sample, ``label`` is the one that is wrong, and ``predicted`` says whether it was given.
    """

    label: int
    predicted: int
    confidence: float
    source: str
    picture: str | None = None


@dataclass(frozen=True)
class Remedies:
    """A ``Comparison``, with the table and the remarks that it prints. The last column holds the verdict."""

    stored: Stored
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    remarks: Sequence[str]


@dataclass(frozen=True)
class Page:
    """A section is left out where it has nothing to show.

    Attributes:
        title: The heading.
        scores: The ``Scores`` of the classifier that the page is about.
        data: What they were measured on, such as "test data".
        summary: The paragraph that the page opens with.
        before: The ``Scores`` to set them against, on the same data.
        interval: The 95% interval of the objective.
        facts: Where it all came from, such as the checkpoint.
        warnings: What the reader must not miss.
        thin: Which classes and cells have too few samples.
        notes: What else to know.
        rounds: The ``Report`` of a fine-tuning run.
        remedies: The methods that were compared.
        mistakes: The worst mistakes.
        views: The ``Scores`` on each view of a focus.
        views_data: What those were measured on.
        examples: The same few samples in each view, as data URLs.
    """

    title: str
    scores: Stored
    data: str
    summary: str | None = None
    before: Stored | None = None
    interval: Sequence[float] | None = None
    facts: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    thin: str | None = None
    notes: Sequence[str] = ()
    rounds: Stored | None = None
    remedies: Remedies | None = None
    mistakes: Sequence[Mistake] = ()
    views: Mapping[str, Stored] = field(default_factory=dict)
    views_data: str = "validation data"
    examples: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def multilabel(self) -> bool:
        return bool(self.scores.get("multilabel"))

    @property
    def names(self) -> Sequence[str]:
        return self.scores["class_names"] or [
            f"class {k}" for k in range(len(self.scores["support"]))
        ]
