"""Focuses: functions that take a shortcut out of a batch of inputs, for ``FaXDataModule(focus=...)``.

Any function that maps a batch of inputs to one of the same shape is a focus. This module has the common ones.
"""

from lightning_fax.focus._base import BatchFocus, FocusContext
from lightning_fax.focus._color import ColorJitter, Grayscale, RandomColor
from lightning_fax.focus._combined import Compose, Swapped
from lightning_fax.focus._foreground import Foreground
from lightning_fax.focus._functions import PerSample
from lightning_fax.focus._hide import Hide
from lightning_fax.focus._mixing import CutMix, MixUp
from lightning_fax.focus._photometric import Blur, FixedExposure
from lightning_fax.focus._words import Words

__all__ = [
    "BatchFocus",
    "Blur",
    "ColorJitter",
    "Compose",
    "CutMix",
    "FixedExposure",
    "FocusContext",
    "Foreground",
    "Grayscale",
    "Hide",
    "MixUp",
    "PerSample",
    "RandomColor",
    "Swapped",
    "Words",
]
