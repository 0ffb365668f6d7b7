"""The upright boxes around the shapes that labelling tools draw."""

import math
from collections.abc import Sequence

from detector.data.formats.annotations import Box


def finite(text: str | None, what: str) -> float:
    try:
        value = float(text or "")
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{what} is {(text or '').strip()[:40]!r}; it must be a number such as 12 or 12.5")
    return value


def around(points: Sequence[float]) -> Box:
    """Of x, y, x, y, ... in any order."""
    xs, ys = points[0::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def turned(box: Box, degrees: float, is_ellipse: bool = False) -> Box:
    """Of a rectangle, or the ellipse inside it, that is rotated about its centre."""
    if not degrees % 180:
        return box
    x0, y0, x1, y1 = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    reach = math.hypot if is_ellipse else lambda a, b: a + b
    width, height = reach((x1 - x0) * cos, (y1 - y0) * sin), reach((x1 - x0) * sin, (y1 - y0) * cos)
    x0, y0, x1, y1 = centred((x0 + x1) / 2, (y0 + y1) / 2, width, height)
    return round(x0, 6), round(y0, 6), round(x1, 6), round(y1, 6)


def centred(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
