"""The kinds of finding that an audit lists. They hold only plain values, so that JSON can store them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lightning_fax import focus as focuses
from lightning_fax._util.checks import UsageError
from lightning_fax.focus._saving import saved

_FOUND_FOCUSES = ("Blur", "FixedExposure", "Foreground", "Grayscale", "Hide", "Words")


@dataclass(frozen=True)
class Example:
    """One sample as the page shows it. ``picture`` is a data URL, and ``marked`` lists words to highlight."""

    caption: str
    picture: str | None = None
    text: str | None = None
    marked: tuple[str, ...] = ()


@dataclass(frozen=True)
class Part:
    """A part of the inputs, and how far the model's predictions follow it.

    Attributes:
        name: What the part is, such as "colour" or "the column age".
        pull: How often a sample that is given this part of a sample from another class is then predicted as that
            class, less how often that happens with a part from its own class. 0 is no reliance, and 1 is full reliance.
        interval: The 95% confidence interval of the pull.
        suspect: Whether the part pulls harder than one of its size and kind normally does, or is the narrower part
            that accounts for the pull of such a one.
        label: The index of the class that the part pulls towards, if it was measured for one class only.
        explained_by: The name of a narrower part that accounts for this one's pull, if there is one.
        examples: A few triples of a sample, a donor, and that sample with the donor's part.
        config: The focus as a config gives it, with ``class_path`` and ``init_args``. None for a part of your own
            that a config cannot give.
        auc: How well this part alone predicts the label, whatever the model does: the cross-validated ROC AUC of a
            linear fit, for the class that it tells best. A part that is not suspect is judged while the suspect ones,
            and narrower ones that predict the label, are swapped. It is None for words, large boxes, the background
            and parts of your own.
        predicts: The index of that class, if the AUC is so high that the data may be confounded.
    """

    name: str
    pull: float
    interval: tuple[float, float]
    suspect: bool
    label: int | None = None
    explained_by: str | None = None
    examples: tuple[tuple[Example, ...], ...] = field(default=(), repr=False)
    config: dict[str, Any] | None = field(default=None, repr=False)
    auc: float | None = None
    predicts: int | None = None

    @cached_property
    def focus(self) -> focuses.Swapped:
        """The focus for ``FaXDataModule`` that swaps this part between training samples, so that it says nothing."""
        if self.config is None:
            raise UsageError(
                f"The part {self.name!r} was one of your own, and a stored audit does not hold "
                "its focus."
            )
        return focuses.Swapped(built_focus(self.config["init_args"]["focus"]))


@dataclass(frozen=True)
class Slice:
    """A subset of one class's validation samples on which the model fails more often than chance explains.

    Attributes:
        name: What its samples have in common, such as "age is at least 58".
        label: The index of the class.
        size: The number of its samples.
        error_rate: The share of them that the model gets wrong.
        error_rate_elsewhere: The same share for the other samples of the class.
        q_value: The false discovery rate at which the slice is still found, over all slices that were tried.
        is_group: Whether the slice is one of the data's groups.
        examples: A few of its mistakes.
    """

    name: str
    label: int
    size: int
    error_rate: float
    error_rate_elsewhere: float
    q_value: float
    is_group: bool = False
    examples: tuple[Example, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class SuspectLabel:
    """A sample whose label is probably wrong.

    Attributes:
        split: "train", "validation" or "test".
        index: The sample's index in that split's data set, or its position in a stream.
        given: The index of the class that it is labelled as.
        suggested: The index of the class that it most likely has.
        given_probability: The probability of the given label, by a classifier that was not fitted to this sample.
        suggested_probability: The probability of the suggested label, by the same classifier.
        file: The sample's file, where the data set lists its files.
        example: The sample itself, for the first few.
    """

    split: str
    index: int
    given: int
    suggested: int
    given_probability: float
    suggested_probability: float
    file: str | None = None
    example: Example | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Copy:
    """A held-out sample, and a near copy of it in an earlier split.

    Attributes:
        split: "validation" or "test".
        index: The sample's index in that split's data set.
        other_split: "train" or "validation".
        other_index: The copy's index there.
        similarity: From 0 to 1, where 1 means that the two cannot be told apart.
        same_label: Whether the two have the same label.
        file: The sample's file, where the data set lists its files.
        other_file: The copy's file.
        examples: The two samples, for the first few copies.
    """

    split: str
    index: int
    other_split: str
    other_index: int
    similarity: float
    same_label: bool
    file: str | None = None
    other_file: str | None = None
    examples: tuple[Example, ...] = field(default=(), repr=False)


def focus_config(kind: str, **arguments: Any) -> dict[str, Any]:
    """Return a focus as a config gives it. Arguments that are None are left to their defaults."""
    given = {name: value for name, value in arguments.items() if value is not None}
    config = {"class_path": f"{focuses.__name__}.{kind}"}
    return {**config, "init_args": given} if given else config


def composed_config(configs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the config of one focus that hides what each of some focuses hides."""
    listed = [
        part for config in configs for part in config.get("init_args", {}).get("focuses", [config])
    ]
    return listed[0] if len(listed) == 1 else focus_config("Compose", focuses=listed)


def config_of(focus: Any) -> dict[str, Any] | None:
    """Return a user's focus as a config gives it, or None if ``built_focus`` could not build the same one."""
    if type(focus) is focuses.Compose:
        parts: list[Any] = list(map(config_of, focus.focuses))
        return None if None in parts else composed_config(parts)
    state = saved(focus)
    # `Words` does not keep the tokenizer that it was built with.
    if state["arguments"] is None or state["name"] not in set(_FOUND_FOCUSES) - {"Words"}:
        return None
    return focus_config(state["name"], **state["arguments"])


def built_focus(config: Mapping[str, Any]) -> Any:
    """Build a focus that an audit found. A stored audit may come from anyone, so no other class is built."""
    module, _, kind = config["class_path"].rpartition(".")
    if (module, kind) == (focuses.__name__, "Compose"):
        return focuses.Compose(list(map(built_focus, config["init_args"]["focuses"])))
    if module != focuses.__name__ or kind not in _FOUND_FOCUSES:
        raise UsageError(
            f"The stored audit names {config['class_path']!r}, which is not a focus that an "
            "audit finds."
        )
    return getattr(focuses, kind)(**config.get("init_args", {}))
