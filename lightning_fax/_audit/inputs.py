"""What an audit needs to know about one kind of input. Images, tables and texts each fill this in."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.findings import Example, built_focus
from lightning_fax._audit.swaps import Swaps
from lightning_fax._data import fields, rows
from lightning_fax._data.fields import Key, Layout
from lightning_fax._data.sketches import name_digests


@dataclass
class Candidate:
    """A part whose pull is to be measured.

    Attributes:
        name: What the part is.
        config: The focus that hides it, as a config gives it. None for some parts of the user's own.
        usual_pull: The most that a part of this size and kind pulls when it is no shortcut.
        preference: Multiplies the pull where suspects are ranked. It is higher for narrower parts.
        donors: Marks the rows of the pool that have the part, all of one class. None means that every row has it.
        marked: The words to highlight in its examples.
        own_focus: The focus that hides a part of the user's own.
        share: How much of an image it covers, where a narrower part may take a broader one's place.
        summary: Returns a few numbers about the part for each row of a batch, to predict the label from.
        among: Marks the rows of the pool to measure it on. None means all rows.
        training_config: The focus that hides it in training batches, if augmentation moves it.
    """

    name: str
    config: dict[str, Any] | None
    usual_pull: float
    preference: float = 1.0
    donors: Tensor | None = None
    marked: tuple[str, ...] = ()
    own_focus: Any = None
    share: float | None = None
    summary: Callable[[Any], Tensor] | None = None
    among: Tensor | None = None
    training_config: dict[str, Any] | None = None

    @cached_property
    def focus(self) -> Any:
        return built_focus(self.config or {}) if self.own_focus is None else self.own_focus

    @cached_property
    def training_focus(self) -> Any:
        return built_focus(self.training_config) if self.training_config else self.focus

    def argument(self, name: str) -> Any:
        """Return an argument of the part's focus, or None if its config has no such one."""
        return self.config and self.config.get("init_args", {}).get(name)


@dataclass(frozen=True)
class Attribute:
    """Something that some validation samples have in common, and by which a slice can be named.

    Attributes:
        name: What they have in common.
        members: A mask of those samples.
        marked: The word or the column that it is about, which examples highlight.
        is_group: Whether it is one of the data's groups.
    """

    name: str
    members: Tensor
    marked: tuple[str, ...] = ()
    is_group: bool = False


class Inputs:
    """One field of the model's inputs. This base class stands for a kind that has no checks of its own.

    Attributes:
        layout: Where a batch has its inputs.
        key: The field's key within the inputs, or None if the inputs have only this field.
        tried: Which parts are tried, for the reader. It is empty if ``candidates`` must not be called.
        why_no_parts: The note for a kind that is known, but whose parts cannot be tried.
        copy_distance: How far apart the unit-length fingerprints of two copies may lie. At 0, they are hashes.
        copies_sought: Which copies are found and which are not, for the reader.
        can_show: Whether ``example`` shows the sample, and not only a caption.
    """

    tried = ""
    why_no_parts = ""
    copy_distance = 0.0
    copies_sought = "identical values"
    can_show = False

    def __init__(self, layout: Layout, key: Key | None) -> None:
        self.layout = layout
        self.key = key

    @property
    def is_known(self) -> bool:
        """Whether the field is of a kind that has checks."""
        return type(self) is not Inputs

    def values(self, batch: Any) -> Any:
        inputs = self.layout.inputs(batch)
        return inputs if self.key is None else fields.get(inputs, self.key)

    def accepts(self, batch: Any) -> bool:
        """Return whether a later batch is of the kind that the first one was."""
        return True

    def fingerprints(self, batch: Any) -> Tensor:
        """Return a short vector for each row that is nearly the same in a copy, or as here a hash of the row."""
        return row_hashes(self.values(batch))

    def describe(self, batch: Any) -> Any:
        """Return what ``attributes`` needs to know about the rows of a batch."""
        return None

    def attributes(self, descriptions: list[Any], files: Sequence[str]) -> Iterable[Attribute]:
        """Return the ways to slice a split, given what ``describe`` returned for each batch, and any files."""
        return ()

    def candidates(self, swaps: Swaps, notes: list[str]) -> Iterable[Candidate]:
        """Return the parts to measure. A search may run the model, and adds to ``notes`` what it left out."""
        raise NotImplementedError

    def example(self, batch: Any, caption: str, part: Candidate | None = None) -> Example:
        """Return the first row of ``batch`` as the page shows it."""
        return Example(caption)


class Signals(Inputs):
    """Numbers that are neither an image nor a table, such as audio. They are checked for copies only."""

    why_no_parts = (
        "The inputs look like a signal, such as audio. They give no slices, and only parts of "
        "your own are tried."
    )
    copy_distance = 0.35
    copies_sought = "nearly the same signal, but not one that is shifted in time"

    def fingerprints(self, batch: Any) -> Tensor:
        means = F.adaptive_avg_pool1d(self.values(batch).flatten(1).float().nan_to_num(), 256)
        return means - means.mean(1, keepdim=True)


def row_hashes(values: Any) -> Tensor:
    """Return a hash of each row of some texts or tensors. The zeros that pad a row change nothing."""
    tensors = rows.tensors_in(values)
    if not tensors:
        return name_digests(values)
    table = torch.cat([tensor[..., None].flatten(1).cpu().double() for tensor in tensors], 1)
    table = table.where(~table.isnan(), torch.nan) + 0.0  # one kind of NaN, and one of zero
    hashes = (hashlib.sha256(row.tobytes().rstrip(b"\0")).digest() for row in table.numpy())
    return torch.tensor([int.from_bytes(found[:8], "little", signed=True) for found in hashes])


def cut_points(values: Tensor, shares: Sequence[float] = (0.1, 0.25, 0.5, 0.75, 0.9)) -> Tensor:
    """Return the distinct quantiles at which a measure is cut into slices."""
    return values.nanquantile(torch.tensor(shares), interpolation="lower").unique()
