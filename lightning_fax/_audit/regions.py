"""Searching an image for the box or strip that pulls hardest for its size."""

import itertools
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.swaps import Swaps
from lightning_fax.focus import Hide

_SEARCH_PAIRS = 72
_PULL_OF_ANY_BOX, _PULL_BY_SHARE = 0.15, 2.0
_WORTH_REFINING = (
    -0.05
)  # a box of the grid is far larger than the patch in it, so it may pull less than is usual
_TIE_BONUS = 0.1
_MAP_SIDE = 96
_RESERVE = 0.25  # the share of the rows that refining must leave for the final measurements


class Box(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int

    @property
    def region(self) -> list[int]:
        return [self.top, self.left, self.bottom - self.top, self.right - self.left]

    def overlaps(self, other: "Box") -> bool:
        rows = max(self.top, other.top) < min(self.bottom, other.bottom)
        return rows and max(self.left, other.left) < min(self.right, other.right)

    def name(self, height: int, width: int) -> str:
        across, down = (
            self.right - self.left >= 0.75 * width,
            self.bottom - self.top >= 0.75 * height,
        )
        row = ("top", "", "bottom")[3 * (self.top + self.bottom) // (2 * height)]
        column = ("left", "", "right")[3 * (self.left + self.right) // (2 * width)]
        place = f"{row} {column}".strip()
        shape = f"the {'strip' if across != down else 'box'} {f'at the {place}' if place else 'in the middle'}"
        return f"{shape} (rows {self.top}-{self.bottom - 1}, columns {self.left}-{self.right - 1})"


def central_share(box: Box, height: int, width: int) -> float:
    """Return the box's share of the image, with more weight on the middle, where the object usually is."""

    def before(place: float) -> float:
        return place * (0.25 + 0.75 * place * (3 - 2 * place))

    return (before(box.bottom / height) - before(box.top / height)) * (
        before(box.right / width) - before(box.left / width)
    )


def usual_pull(share: float) -> float:
    return _PULL_OF_ANY_BOX + _PULL_BY_SHARE * share


def strongest_boxes(swaps: Swaps, images: Tensor, key: int | str | None) -> Iterator[Box]:
    """Yield the box whose pull most exceeds the usual one, and a second box elsewhere if that is promising too."""
    height, width = images.shape[-2:]
    pairs = swaps.pairs(_SEARCH_PAIRS, "search")

    @cache
    def excess(box: Box) -> float:
        pull = swaps.pull(Hide(region=box.region, key=key), pairs).value
        return pull - usual_pull(central_share(box, height, width))

    grid = sorted(_grid(height, width), key=excess, reverse=True)
    # A model may use only some of a tag, and learn the rest once that is swapped. The pixels show all of it.
    tied = _brightest_box(_ties(images, swaps.predicted).sum(0), height, width)
    first = _refined(grid[0], excess, swaps, height, width)
    first = tied if excess(tied) + _TIE_BONUS * (excess(tied) > 0) > excess(first) else first
    yield first
    second = next((box for box in grid if not box.overlaps(first)), None)
    if second is not None and excess(second) > _WORTH_REFINING:
        yield _refined(second, excess, swaps, height, width)


def box_of_one_class(images: Tensor, predicted: Tensor) -> tuple[Box, int]:
    """Return the box and the class that are most tied to each other, as a watermark is to the one class that has it."""
    ties = _ties(images, predicted).flatten(1)
    label = int((ties.amax(1) - ties.median(1).values).argmax())
    height, width = images.shape[-2:]
    return _brightest_box(ties[label].view(min(height, _MAP_SIDE), -1), height, width), label


def _grid(height: int, width: int) -> Iterator[Box]:
    """Yield 4 by 4 overlapping boxes, four strips across and four strips down."""
    spans = [(start, start + 9) for start in (0, 5, 10, 15)]
    strips, whole = [(start, start + 6) for start in (0, 6, 12, 18)], [(0, 24)]
    for rows, columns in ((spans, spans), (strips, whole), (whole, strips)):
        for (top, bottom), (left, right) in itertools.product(rows, columns):
            yield Box(
                top * height // 24,
                left * width // 24,
                -(-bottom * height // 24),
                -(-right * width // 24),
            )


def _refined(
    box: Box, excess: Callable[[Box], float], swaps: Swaps, height: int, width: int
) -> Box:
    """Move one side at a time while that helps, in ever smaller steps. The result has one last step as a margin."""
    limits = (height, width) * 2

    def moved(box: Box, side: int, share: float) -> Box:
        step = max(1, round(abs(share) * limits[side])) * (1 if (share > 0) == (side > 1) else -1)
        return box._replace(**{box._fields[side]: min(max(box[side] + step, 0), limits[side])})

    for share, side, direction in itertools.product((1 / 8, 1 / 16), range(4), (-1, 1)):
        while swaps.share_left > _RESERVE:
            other = moved(box, side, direction * share)
            if min(other.region[2:]) < 1 or excess(other) <= excess(box):
                break
            box = other
    for side in range(4):
        box = moved(box, side, 1 / 32) if min(height, width) >= 24 else box
    return box


def _ties(images: Tensor, predicted: Tensor) -> Tensor:
    """Return a map for each class: the share of each pixel's variance that lies between that class and the mean."""
    size = min(images.shape[-2], _MAP_SIDE), min(images.shape[-1], _MAP_SIDE)
    planes = F.adaptive_avg_pool2d(
        images.reshape(len(images), -1, *images.shape[-2:]).float(), size
    )
    variance, mean = torch.var_mean(planes, 0)
    counts = predicted.bincount().view(-1, 1, 1, 1)
    sums = (
        planes.new_zeros(len(counts), *mean.shape).index_add_(0, predicted, planes) - counts * mean
    )
    return (
        sums.square() / (counts.clamp_min(1) * len(planes) * (variance + 0.01 * variance.mean()))
    ).mean(1)


def _brightest_box(ties: Tensor, height: int, width: int) -> Box:
    """Return the box with the greatest sum of how far ``ties`` lies above a level between its usual and its peak."""
    usual = ties.flatten().quantile(0.4)
    above = (
        F.pad(ties - usual - 0.3 * (ties.max() - usual), (1, 0, 1, 0))
        .nan_to_num()
        .cumsum(0)
        .cumsum(1)
    )
    bands = above[None] - above[:, None]  # by top, bottom and right
    lowest, lefts = bands.cummin(2)
    is_band = torch.ones(len(above), len(above)).triu(1).bool()[..., None]
    top, bottom, right = map(
        int, torch.unravel_index((bands - lowest).where(is_band, -1).argmax(), bands.shape)
    )
    left, (rows, columns) = int(lefts[top, bottom, right]), ties.shape
    left, right = (left, right) if left < right else (0, columns)
    return Box(
        top * height // rows,
        left * width // columns,
        -(-bottom * height // rows),
        -(-right * width // columns),
    )
