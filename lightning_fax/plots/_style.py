"""The colours, the labels and the kind of figure that all plots share."""

import io
import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from PIL import ExifTags, Image

from lightning_fax._util.own_files import SIGNATURE
from lightning_fax._util.text import plain, short_names

BEFORE = "#8c8c8c"
AFTER = "#0072b2"
SECOND = "#d55e00"
_WITH_METADATA = ("png", "svg", "pdf", "eps", "ps")
FORMATS = (*_WITH_METADATA, "jpg", "jpeg", "tif", "tiff", "webp")
MOST_LABELS = 100  # on one axis
MOST_LARGE_LABELS = 30  # more than these are set in a smaller font


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Show the figure in a notebook, which prints a plain ``Figure`` as text until pyplot has drawn one."""
        return png(self)


def png(drawn: Figure) -> bytes:
    """Return a figure as the content of a PNG file."""
    buffer = io.BytesIO()
    save(drawn, buffer, "png")
    return buffer.getvalue()


def save(drawn: Figure, file: Any, file_format: str, **options: Any) -> None:
    """Write a figure with our signature in its metadata, by which a later run knows that it may replace the file."""
    if file_format in _WITH_METADATA:
        options["metadata"] = {"Creator": SIGNATURE}
    else:
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = SIGNATURE
        options["pil_kwargs"] = {"exif": exif}
    drawn.savefig(file, format=file_format, **options)


def figure(width: float, height: float) -> Figure:
    """Return a figure that pyplot does not hold on to, so that it is freed like any object."""
    return _Figure(figsize=(width, height), layout="constrained")


def text(value: str, width: int = 24) -> str:
    """Return a user's text so that matplotlib shows it as it is, and not as mathematics."""
    return plain(str(value), width).replace("$", r"\$")


def label(axis: Axis, labels: Sequence[str], step: int = 1) -> None:
    """Put ``labels`` at the positions 0, ``step``, 2 ``step`` and so on."""
    size = 9 if len(labels) <= MOST_LARGE_LABELS else 6.5
    axis.set_ticks(range(0, step * len(labels), step), labels, fontsize=size)


def label_classes(axis: Axis, classes: Sequence[int], names: Sequence[str] | None) -> list[str]:
    """Label an axis with ``classes``, or with every nth where they are too many. Return the labels."""
    step = math.ceil(len(classes) / MOST_LABELS)
    short = short_names(names or (), 24)
    labels = [text(short[k]) if short else str(k) for k in classes[::step]]
    label(axis, labels, step)
    return labels
