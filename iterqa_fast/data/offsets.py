"""The ways in which tools count the characters before an answer."""

from itertools import product
from typing import NamedTuple

import numpy as np


class Convention(NamedTuple):
    """What one character counted for, when an offset was taken.

    Attributes:
        unit: "code point" as in Python, "utf-16" as in JavaScript and Excel, or "utf-8" for bytes.
        line_break: 1 or 2 if the text had LF or CRLF then, or None if it had what it has now.
    """

    unit: str
    line_break: int | None


CONVENTIONS = tuple(
    Convention(unit, line_break)
    for line_break, unit in product((None, 1, 2), ("code point", "utf-16", "utf-8"))
)
AS_IN_PYTHON = CONVENTIONS[0]

# The code points from which a character takes one unit more.
_WIDER_FROM = {"code point": (), "utf-16": (0x10000,), "utf-8": (0x80, 0x800, 0x10000)}


def conventions_agree(text: str) -> bool:
    return text.isascii() and "\n" not in text


def counted_offsets(text: str, convention: Convention) -> np.ndarray:
    """`[len(text) + 1]`: the offset that `convention` gives to each character, and to the end."""
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype="<u4")
    widths = np.ones(len(points), dtype=np.int32)
    for least in _WIDER_FROM[convention.unit]:
        widths += points >= least
    if convention.line_break is not None:
        feeds = points == ord("\n")
        widths[feeds] = convention.line_break
        widths[:-1][feeds[1:] & (points[:-1] == ord("\r"))] = 0
    return np.concatenate([[0], widths]).cumsum(dtype=np.int32)
