"""Searching images for the box or strip that pulls hardest for its size."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.classes import spread_between_classes
from lightning_fax._audit.findings import composed_config, focus_config
from lightning_fax._audit.swaps import Swaps
from lightning_fax._data.fields import Key
from lightning_fax.focus import Hide

_SEARCH_PAIRS = 72
# A box of the grid is far larger than the patch in it, so it may pull less than is usual.
_WORTH_REFINING = -0.05
_TIE_BONUS = 0.1
_CLEAR_TIE = 0.2
SMALL_SHARE = 0.15  # a larger box may hold the object itself
_RESERVE = 0.35  # the share of the rows that refining must leave for the final measurements


class Box(NamedTuple):
    """A rectangle of pixels, which does not include the row ``bottom`` and the column ``right``."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def region(self) -> list[int]:
        """The box as ``Hide`` takes it: top, left, height and width."""
        return [self.top, self.left, self.bottom - self.top, self.right - self.left]

    def overlaps(self, other: "Box") -> bool:
        shares_rows = max(self.top, other.top) < min(self.bottom, other.bottom)
        shares_columns = max(self.left, other.left) < min(self.right, other.right)
        return shares_rows and shares_columns

    def scaled(self, old_size: Sequence[int], new_size: Sequence[int]) -> "Box":
        """Return the pixels that the box covers once its image is resized."""
        rows, columns = old_size
        height, width = new_size
        return Box(
            self.top * height // rows,
            self.left * width // columns,
            math.ceil(self.bottom * height / rows),
            math.ceil(self.right * width / columns),
        )

    def mirrored(self, axis: int, size: Sequence[int]) -> "Box":
        """Return where the box lies once an image of this size is flipped along the axis 0 (rows) or 1 (columns)."""
        sides = list(self)
        sides[axis] = size[axis] - self[axis + 2]
        sides[axis + 2] = size[axis] - self[axis]
        return Box(*sides)

    def grown(self, margin: float, size: Sequence[int]) -> "Box":
        """Return the box with a margin, given as a share of the image's sides, as far as the image reaches."""
        height, width = size
        down = round(margin * height)
        across = round(margin * width)
        return Box(
            max(self.top - down, 0),
            max(self.left - across, 0),
            min(self.bottom + down, height),
            min(self.right + across, width),
        )

    def name(self, height: int, width: int) -> str:
        """Return the box in words, for an image of this size."""
        top, left, bottom, right = self
        is_wide = right - left >= 0.75 * width
        is_tall = bottom - top >= 0.75 * height
        shape = "box" if is_wide == is_tall else "strip"
        # The third of the image in which the box's centre lies.
        row = ("top", "", "bottom")[3 * (top + bottom) // (2 * height)]
        column = ("left", "", "right")[3 * (left + right) // (2 * width)]
        corner = f"{row} {column}".strip()
        place = f"at the {corner}" if corner else "in the middle"
        return f"the {shape} {place} (rows {top}-{bottom - 1}, columns {left}-{right - 1})"


def usual_pull(share: float) -> float:
    """Return the most that a region with this share of the image pulls when it is no shortcut."""
    return 0.15 + 2.0 * share


class BoxSearch:
    """Finds boxes that the predictions follow, by swapping them and by how their pixels go with the classes.

    Args:
        swaps: Runs the model on altered samples.
        small: The pool's images at a small size, of the shape (N, C, H, W).
        size: The height and the width that they really have.
        key: The images' key within the inputs.
        among: A mask of the pool's rows to search. By default, all.
    """

    def __init__(
        self,
        swaps: Swaps,
        small: Tensor,
        size: Sequence[int],
        key: Key | None,
        among: Tensor | None = None,
    ) -> None:
        self.size = size
        self.among = among
        self._swaps = swaps
        self._key = key
        self._pairs = swaps.pairs(_SEARCH_PAIRS, "search", among=among)
        rows = slice(None) if among is None else among
        # The labels show a tag that the model hardly uses, and the predictions one that lies on
        # any class at random.
        self._ties = _ties(small[rows], [swaps.predicted[rows], swaps.labels[rows]])
        self._ties_elsewhere = self._ties
        if among is not None:
            self._ties_elsewhere = _ties(
                small[~among], [swaps.predicted[~among], swaps.labels[~among]]
            )
        self._excesses: dict[Box, float] = {}

    def config(self, boxes: Sequence[Box]) -> dict[str, Any]:
        """Return the focus that hides some boxes, as a config gives it."""
        hidden = [focus_config("Hide", region=box.region, key=self._key) for box in boxes]
        return composed_config(hidden)

    def share(self, box: Box) -> float:
        """Return the box's share of the image, with more weight on the middle, where the object usually is."""
        height, width = self.size
        down = _weight_before(box.bottom / height) - _weight_before(box.top / height)
        across = _weight_before(box.right / width) - _weight_before(box.left / width)
        return down * across

    def strongest_boxes(self) -> Iterator[Box]:
        """Yield the box whose pull most exceeds the usual one, and a second one elsewhere if that is promising."""
        grid = sorted(self._grid(), key=self._excess, reverse=True)

        # A model may use only some of a tag, and learn the rest once that is swapped. The pixels
        # show all of it, so their box is preferred if it pulls at all.
        first = tied = self.tied_box()
        if self.share(tied) > SMALL_SHARE or self._excess(tied) < self._excess(grid[0]):
            refined = self._refined(grid[0])
            bonus = _TIE_BONUS if self._excess(tied) > 0 else 0
            if self._excess(refined) >= self._excess(tied) + bonus:
                first = refined
        yield first

        second = next((box for box in grid if not box.overlaps(first)), None)
        if second is not None and self._excess(second) > _WORTH_REFINING:
            yield self._refined(second)

    def tied_box(self) -> Box:
        """Return the box whose pixels are most tied to the classes."""
        return self._brightest_box(self._ties.sum(0))

    def box_of_one_class(self) -> tuple[Box, int] | None:
        """Return the box and the class that are most tied to each other, as a watermark is to its class."""
        ties = self._ties.flatten(1)
        label = int((ties.amax(1) - ties.median(1).values).argmax())
        box = self._brightest_box(self._ties[label])
        top, left, bottom, right = box.scaled(self.size, self._ties.shape[1:])
        inside = self._ties[:, top:bottom, left:right].sum((1, 2))
        # With two classes, a box that is tied to one of them is tied to both.
        stands_out = inside.count_nonzero() > 2 and inside[label] > inside.sum() / 3
        return (box, label) if stands_out and self.share(box) < 0.2 else None

    def fades_elsewhere(self, box: Box) -> bool:
        """Return whether a box is clearly tied to the classes in the searched rows, and far less in the others."""
        top, left, bottom, right = box.scaled(self.size, self._ties.shape[1:])
        here, elsewhere = (
            float(ties[top:bottom, left:right].mean() - ties.median())
            for ties in (self._ties.sum(0), self._ties_elsewhere.sum(0))
        )
        return here > _CLEAR_TIE and elsewhere < here / 2

    def is_piece_of_tag(self, box: Box) -> bool:
        """Return whether a box lies on a small one that is tied to all classes, and pulls hard."""
        tag = self.tied_box()
        is_small = self.share(tag) <= SMALL_SHARE
        return is_small and tag.overlaps(box) and self._excess(tag) > _TIE_BONUS

    def _excess(self, box: Box) -> float:
        """Return by how much the box's pull exceeds the usual one. Each box is measured only once."""
        if box not in self._excesses:
            pull = self._swaps.pull(Hide(region=box.region, key=self._key), self._pairs)
            self._excesses[box] = pull.value - usual_pull(self.share(box))
        return self._excesses[box]

    def _grid(self) -> Iterator[Box]:
        """Yield 4 by 4 overlapping boxes, four strips across and four strips down."""
        # All are in 24ths of a side.
        spans = [(start, start + 9) for start in (0, 5, 10, 15)]
        strips = [(start, start + 6) for start in (0, 6, 12, 18)]
        whole = [(0, 24)]
        for rows, columns in ((spans, spans), (strips, whole), (whole, strips)):
            for (top, bottom), (left, right) in itertools.product(rows, columns):
                yield Box(top, left, bottom, right).scaled((24, 24), self.size)

    def _refined(self, box: Box) -> Box:
        """Move one side at a time while that helps, in ever smaller steps, and then add a margin."""
        for step, side, direction in itertools.product((1 / 8, 1 / 16), range(4), (-1, 1)):
            while self._swaps.share_left > _RESERVE:
                other = self._moved(box, side, direction * step)
                if min(other.region[2:]) < 1 or self._excess(other) <= self._excess(box):
                    break
                box = other
        return box.grown(1 / 32, self.size) if min(self.size) >= 24 else box

    def _moved(self, box: Box, side: int, share: float) -> Box:
        """Move a side outwards by a share of the image, or inwards if the share is negative."""
        limit = self.size[side % 2]
        pixels = max(1, round(abs(share) * limit))
        is_bottom_or_right = side > 1
        sides = list(box)
        sides[side] += pixels if (share > 0) == is_bottom_or_right else -pixels
        sides[side] = min(max(sides[side], 0), limit)
        return Box(*sides)

    def _brightest_box(self, ties: Tensor) -> Box:
        """Return the box in which a map lies furthest, in sum, above a level between its usual value and its peak."""
        usual = ties.quantile(0.4)
        above = (ties - usual - 0.3 * (ties.max() - usual)).nan_to_num()
        sums = F.pad(above, (1, 0, 1, 0)).cumsum(0).cumsum(1)

        # bands[top, bottom, right] is the sum over those rows, up to that column. The best left
        # side of a box is where that sum is lowest before its right side.
        bands = sums[None] - sums[:, None]
        lowest, lefts = bands.cummin(2)
        is_band = torch.ones(len(sums), len(sums)).triu(1).bool()[..., None]
        best = (bands - lowest).where(is_band, -1).argmax()
        top, bottom, right = map(int, torch.unravel_index(best, bands.shape))
        left = int(lefts[top, bottom, right])
        if left >= right:  # nothing lies above the level
            left = 0
            right = ties.shape[1]
        return Box(top, left, bottom, right).scaled(ties.shape, self.size)


def _weight_before(place: float) -> float:
    """Return the share of a side's weight that lies before a place from 0 to 1."""
    return place * (0.25 + 0.75 * place * (3 - 2 * place))


def _ties(small: Tensor, ways: Sequence[Tensor]) -> Tensor:
    """Return a map for each class: the share of each pixel's variance that the class's mean explains.

    ``ways`` gives each image's class in several ways. The strongest tie counts, for the classes of the first way.
    """
    variance, mean = torch.var_mean(small, 0)
    centred = small - mean
    explained, *others = (spread_between_classes(centred, classes) for classes in ways)
    for other in others:
        shared = min(len(explained), len(other))
        explained[:shared] = explained[:shared].maximum(other[:shared])
    explained[ways[0].bincount() == 0] = 0
    # The addition keeps a pixel that hardly varies from standing out.
    return (explained / len(small) / (variance + 0.01 * variance.mean())).mean(1)
