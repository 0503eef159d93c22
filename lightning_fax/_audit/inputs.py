"""What an audit needs to know about one kind of input. Images, tables and texts each fill this in."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.findings import Example, built_focus
from lightning_fax._audit.swaps import Swaps
from lightning_fax._data import fields
from lightning_fax._data.fields import Key, Layout


@dataclass
class Candidate:
    """A part whose pull is to be measured.

    Attributes:
        name: What the part is.
        config: The focus that hides it, as a config gives it.
        usual_pull: The most that a part of this size and kind pulls when it is no shortcut.
        preference: Multiplies the pull where suspects are ranked. It is higher for narrower parts.
        donors: Marks the rows of the pool that have the part, all of one class. None means that every row has it.
        marked: The words to highlight in its examples.
    """

    name: str
    config: dict[str, Any] | None
    usual_pull: float
    preference: float = 1.0
    donors: Tensor | None = None
    marked: tuple[str, ...] = ()

    @cached_property
    def focus(self) -> Any:
        assert self.config is not None, "a user's own part is given its focus"
        return built_focus(self.config)


class Attribute(NamedTuple):
    """Something that some validation samples have in common, and by which a slice can be named."""

    name: str
    members: Tensor
    marked: tuple[str, ...] = ()
    is_group: bool = False


class Inputs:
    """One field of the model's inputs. This base class stands for a kind that has no checks of its own.

    ``key`` is the field's key within the inputs, or None if the inputs have only this field.
    """

    tried = ""  # what is searched for parts
    why_no_parts = ""  # or else why nothing is
    copy_distance = 0.0  # how far apart the unit-length fingerprints of two copies may lie

    def __init__(self, layout: Layout, key: Key | None) -> None:
        self.layout, self.key = layout, key

    def values(self, batch: Any) -> Any:
        inputs = self.layout.inputs(batch)
        return inputs if self.key is None else fields.get(inputs, self.key)

    def accepts(self, batch: Any) -> bool:
        """Whether a later batch is of the kind that the first one was."""
        return True

    def fingerprints(self, batch: Any) -> Tensor | None:
        """Return a short vector for each row, which nearly stays the same in a copy of it."""
        return None

    def descriptions(self, batch: Any) -> list[Any]:
        """Return what ``attributes`` needs to know about each row."""
        return []

    def attributes(self, descriptions: list[Any]) -> Iterator[Attribute]:
        yield from ()

    def candidates(self, swaps: Swaps, notes: list[str]) -> Iterator[Candidate]:
        """Yield the parts to measure. A search may run the model, and ``notes`` is told what it left out."""
        notes.extend(filter(None, [self.why_no_parts]))
        yield from ()

    def example(self, batch: Any, caption: str, part: Candidate | None = None) -> Example:
        """Return the first row of ``batch`` as the page shows it."""
        return Example(caption)


class Signals(Inputs):
    """Numbers that are neither an image nor a table, such as audio. They are checked for copies only."""

    why_no_parts = "The inputs look like a signal, such as audio. They give no slices, and only parts of your own are tried."
    copy_distance = 0.35

    def fingerprints(self, batch: Any) -> Tensor:
        means = F.adaptive_avg_pool1d(self.values(batch).flatten(1).float().nan_to_num(), 256)
        return means - means.mean(1, keepdim=True)
