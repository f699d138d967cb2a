"""Rectangles of a whole tensor: the common terms of everything that fills or saves a rank's state."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

WEIGHT = "weight"
MOMENTS = ("exp_avg", "exp_avg_sq")


class Box(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int

    @property
    def area(self) -> int:
        return max(self.bottom - self.top, 0) * max(self.right - self.left, 0)

    def overlap(self, other: "Box") -> "Box":
        top, left = max(self.top, other.top), max(self.left, other.left)
        return Box(top, min(self.bottom, other.bottom), left, min(self.right, other.right))

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """This box as an index into the values of one that contains it."""
        top, left = outer.top, outer.left
        return slice(self.top - top, self.bottom - top), slice(self.left - left, self.right - left)


@dataclass(frozen=True)
class Placement:
    """The whole tensor is seen as a matrix `rows` high, of which a rank holds `width` columns from `start`.

    That one form covers every split. A split of a weight's outputs is one long row, a split of its inputs
    is the weight as it is, and SwiGLU's gate and value, which are each split, are two rows.
    """

    name: str
    shape: tuple[int, ...]  # without the vocabulary's padding, whose columns lie past the matrix's edge
    rows: int
    start: int
    width: int
    split: bool  # over the tensor-parallel ranks
    copy: bool  # whether another tensor or pipeline rank holds the original

    @property
    def columns(self) -> int:
        return math.prod(self.shape) // self.rows


@dataclass
class Shard:
    """What one rank holds of one parameter: under ZeRO, a run of its flattened tensor-parallel part."""

    placement: Placement
    offset: int
    state: dict[str, Tensor]  # flat views of the live weight and, unless it is frozen, of Adam's moments

    @classmethod
    def whole(cls, name: str, tensor: Tensor, rows: int, kind: str = WEIGHT) -> "Shard":
        place = Placement(name, tuple(tensor.shape), rows, 0, tensor.numel() // rows, split=False, copy=False)
        return cls(place, 0, {kind: tensor.view(-1)})

    def blocks(self, kind: str) -> Iterator[tuple[Box, Tensor]]:
        """The run as at most three boxes (a row's end, whole rows, a row's start), each with a view of it."""
        place, flat = self.placement, self.state[kind]
        whole = Box(0, place.rows, 0, place.columns)
        done = 0
        while done < len(flat):
            row, column = divmod(self.offset + done, place.width)
            width = min(place.width - column, len(flat) - done)
            height = (len(flat) - done) // width if width == place.width else 1
            box = Box(row, row + height, place.start + column, place.start + column + width)
            if (real := box.overlap(whole)).area:
                yield real, flat[done : done + box.area].view(height, width)[real.within(box)]
            done += box.area
