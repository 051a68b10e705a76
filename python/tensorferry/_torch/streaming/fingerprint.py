"""Noticing the writes that PyTorch's version counter misses.

Those go through a raw pointer, NumPy, or the `.data` of a view.
"""

import math
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .groups import flat

_WORD_BYTES = 8
_LONGEST_SIDE = 127  # to sum longer columns, PyTorch would take much GPU memory
_LEAST_TILES = 16  # since what fills no tile is kept whole


def fingerprint(tensor: Any) -> Any:
    """The sums of the rows and of the columns of a weight's memory, as square tiles of words.

    A change leaves them as they were only if it cancels itself in each of its rows and columns.
    """
    data = flat(tensor.detach()).view(torch.uint8)
    begin = -data.storage_offset() % _WORD_BYTES
    words = max(len(data) - begin, 0) // _WORD_BYTES
    side = min(math.isqrt(words // _LEAST_TILES), _LONGEST_SIDE)
    if side == 0:
        return data.clone()
    side |= 1  # an even number of changes to a word's top bit, which is a sign, would cancel
    end = begin + (words - words % side**2) * _WORD_BYTES
    tiles = data[begin:end].view(torch.int64).view(-1, side, side)
    sums = [tiles.sum(axis).view(-1).view(torch.uint8) for axis in (1, 2)]
    return torch.cat([*sums, data[:begin], data[end:]])
