"""A focus takes the shortcut out of a batch. Any function from a batch of inputs to one like it will do."""

from lightning_fax.focus._base import BatchFocus, FocusContext
from lightning_fax.focus._color import ColorJitter, Grayscale, RandomColor
from lightning_fax.focus._combined import Compose, Swapped
from lightning_fax.focus._foreground import Foreground
from lightning_fax.focus._functions import PerSample
from lightning_fax.focus._hide import Hide
from lightning_fax.focus._mixing import CutMix, MixUp

__all__ = [
    "BatchFocus",
    "ColorJitter",
    "Compose",
    "CutMix",
    "FocusContext",
    "Foreground",
    "Grayscale",
    "Hide",
    "MixUp",
    "PerSample",
    "RandomColor",
    "Swapped",
]
