"""Our own focuses as tensors and plain values, so that a checkpoint can say which one a model was trained with."""

import inspect
from collections.abc import Sequence
from typing import Any

from lightning_fax.focus._color import ColorJitter, Grayscale, RandomColor
from lightning_fax.focus._combined import Compose
from lightning_fax.focus._foreground import Foreground
from lightning_fax.focus._hide import Hide
from lightning_fax.focus._photometric import Blur, FixedExposure
from lightning_fax.focus._words import Words

# Each keeps its arguments as attributes of the same names. A checkpoint can name no other class.
_PLAIN_KINDS = (Blur, ColorJitter, FixedExposure, Foreground, Grayscale, Hide, RandomColor)


def saved(focus: Any) -> dict[str, Any]:
    """Return a focus's name and its arguments. Those of a user's own function or class are None."""
    kind = type(focus)
    arguments = None
    if kind is Compose:
        arguments = {"focuses": [saved(part) for part in focus.focuses]}
    elif kind is Words:
        arguments = _arguments(focus, ["fill", "key", "pad_id"])
        arguments["words"] = [ids for table in focus.spellings for ids in table.tolist()]
        arguments["edges"] = focus.edges
    elif kind in _PLAIN_KINDS:
        arguments = _arguments(focus, list(inspect.signature(kind).parameters))
    return {"name": getattr(focus, "__name__", kind.__name__), "arguments": arguments}


def rebuilt(state: dict[str, Any]) -> Any:
    """Return the focus that ``saved`` describes, or None if some part of it is the user's own."""
    if state["arguments"] is None:
        return None
    arguments = dict(state["arguments"])
    if state["name"] == "Compose":
        parts = [rebuilt(part) for part in arguments["focuses"]]
        return None if None in parts else Compose(parts)
    if state["name"] == "Words":
        edges = arguments.pop("edges")
        words = Words(**arguments)
        words.edges = edges
        return words
    kind = next((kind for kind in _PLAIN_KINDS if kind.__name__ == state["name"]), None)
    return None if kind is None else kind(**arguments)


def _arguments(focus: Any, names: list[str]) -> dict[str, Any]:
    values = {name: _plain(getattr(focus, name)) for name in names}
    # `Hide` keeps a place that it was not given as an empty one.
    return {name: value for name, value in values.items() if value not in (None, [])}


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(item) for item in value]
    return value
