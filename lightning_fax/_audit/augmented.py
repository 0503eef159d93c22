"""Finding the places to which random crops and flips move a mark in the training images.

A mark lies still in the validation images, so its box is found there. But a focus acts on training batches, and must
cover the mark wherever it then lies. That is measured by the pull, so it needs no knowledge of the transforms.
"""

from collections.abc import Sequence

from lightning_fax._audit.findings import built_focus
from lightning_fax._audit.regions import SMALL_SHARE, Box, BoxSearch
from lightning_fax._audit.swaps import Pull, Swaps

_PAIRS = 160
_MARGINS = (0, 1 / 32, 2 / 32, 3 / 32, 4 / 32, 6 / 32, 8 / 32)  # as shares of a side
_USUAL_MARGIN = 4 / 32
_MIRROR_GAIN = 1.25
# Each further pixel hides more of the object, while a sliver of a mark teaches the model little.
_ENOUGH = 0.85


class Mark:
    """A box of the validation images, as the training images show it.

    Args:
        swaps: Runs the model. Its pool has both training and validation rows.
        search: The search that found the box.
        box: The box.
        label: The class to draw the donors from, if only that class has the mark.
    """

    def __init__(
        self, swaps: Swaps, search: BoxSearch, box: Box, label: int | None = None
    ) -> None:
        self._swaps = swaps
        self._search = search
        self._box = box
        self._pulls: dict[tuple[Box, ...], Pull] = {}
        donors = None if label is None else swaps.predicted == label
        unmoved = swaps.pairs(_PAIRS, "moved", donors, among=swaps.is_validation)
        self._whole_pull = swaps.pull(built_focus(search.config([box])), unmoved)
        # A weak pull needs more pairs to show where it is.
        number = _PAIRS if self._whole_pull.value > 0.5 else 2 * _PAIRS
        self._pairs = swaps.pairs(number, "moved", donors, among=~swaps.is_validation)

    def is_moved(self) -> bool:
        """Return whether the box pulls in validation images, and pulls or shows clearly less in training images."""
        if self._whole_pull.interval[0] <= 0:
            return False
        if self._search.fades_elsewhere(self._box):
            return True
        return self._pull([self._box]).interval[1] < _ENOUGH * self._whole_pull.value

    def places(self) -> list[Box]:
        """Return the smallest boxes that pull in training images nearly as the mark does in validation images."""
        enough = _ENOUGH * self._whole_pull.value
        size = self._search.size
        boxes = [self._box]
        for axis in (1, 0):
            unflipped = self._pull(self._grown(boxes, _USUAL_MARGIN)).value
            if unflipped >= enough:
                break
            both = [*boxes, *(box.mirrored(axis, size) for box in boxes)]
            if self._pull(self._grown(both, _USUAL_MARGIN)).value > _MIRROR_GAIN * unflipped:
                boxes = both

        # Crops may cut a mark off, and then no margin brings its whole pull back.
        choices = [self._grown(boxes, margin) for margin in _MARGINS]
        enough = min(enough, _ENOUGH * self._pull(choices[-1]).value)
        return next((grown for grown in choices if self._pull(grown).value >= enough), boxes)

    def _grown(self, boxes: Sequence[Box], margin: float) -> list[Box]:
        return list(dict.fromkeys(box.grown(margin, self._search.size) for box in boxes))

    def _pull(self, boxes: Sequence[Box]) -> Pull:
        """Return the pull of some boxes together in the training images. It is measured only once."""
        key = tuple(boxes)
        if key not in self._pulls:
            focus = built_focus(self._search.config(boxes))
            self._pulls[key] = self._swaps.pull(focus, self._pairs)
        return self._pulls[key]


def shows_moved_mark(swaps: Swaps, search: BoxSearch) -> bool:
    """Return whether a search of the validation images sees a mark that lies elsewhere in the training images."""
    tied = filter(None, [(search.tied_box(), None), search.box_of_one_class()])
    return any(
        search.share(box) <= SMALL_SHARE and Mark(swaps, search, box, label).is_moved()
        for box, label in tied
    )
