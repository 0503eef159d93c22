"""A focus takes the shortcut out of a batch. Any function from a batch of inputs to one like it will do."""

from lightning_fax.focus._base import BatchFocus, FocusContext
from lightning_fax.focus._color import Grayscale, RandomColor
from lightning_fax.focus._foreground import Foreground
from lightning_fax.focus._mixing import CutMix, MixUp

__all__ = ["BatchFocus", "CutMix", "FocusContext", "Foreground", "Grayscale", "MixUp", "RandomColor"]
