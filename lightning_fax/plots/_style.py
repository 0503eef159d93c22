"""What the figures share."""

import io
from collections.abc import Sequence

from matplotlib.axis import Axis
from matplotlib.figure import Figure

from lightning_fax._util.text import plain, short_names

BEFORE, AFTER, SECOND = "#8c8c8c", "#0072b2", "#d55e00"
MOST_LABELS = 100


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show a plain ``Figure`` as a line of text until pyplot has drawn something."""
        return png(self)


def png(drawn: Figure) -> bytes:
    buffer = io.BytesIO()
    drawn.savefig(buffer, format="png")
    return buffer.getvalue()


def figure(width: float, height: float) -> Figure:
    """A figure that pyplot does not hold on to, so that it is freed like any object."""
    return _Figure(figsize=(width, height), layout="constrained")


def text(value: str, width: int = 24) -> str:
    """Return a user's text so that matplotlib shows it as it is, and not as mathematics."""
    return plain(str(value), width).replace("$", r"\$")


def label_classes(axis: Axis, classes: Sequence[int], names: Sequence[str] | None) -> None:
    """Label the positions 0, 1, ... of ``axis`` with ``classes``, or with every nth where they are too many."""
    positions = range(0, len(classes), -(-len(classes) // MOST_LABELS))
    short = short_names(names or (), 24)
    labels = [text(short[classes[k]]) if short else str(classes[k]) for k in positions]
    upright = axis.axis_name == "x" and (len(labels) > 20 or max(map(len, labels)) > 3)  # type: ignore[attr-defined]
    axis.set_ticks(
        positions, labels, fontsize=9 if len(labels) <= 30 else 6.5, rotation=90 if upright else 0
    )
