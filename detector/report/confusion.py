"""A labelled confusion matrix.

Drawn with Pillow, because a run draws two each epoch and matplotlib would take seconds.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from detector.report.fonts import font, shortened

_FULL_COLOUR = np.array([8, 69, 148])
_MOST_CLASSES = 100
_MARGIN = 30


def draw_confusion(counts: np.ndarray, classes: Sequence[str], title: str) -> Image.Image:
    """`counts` has a row for each true class, "nothing" first. Colour is the share of the row."""
    names = np.array(["nothing", *map(shortened, classes)])
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    if len(classes) > _MOST_CLASSES:
        shown = np.append(0, np.sort(1 + np.argsort(-counts[1:].sum(axis=1))[:_MOST_CLASSES]))
        counts, shares, names = counts[np.ix_(shown, shown)], shares[np.ix_(shown, shown)], names[shown]
        title += f" ({_MOST_CLASSES} commonest classes)"
    cell = 72 if len(names) <= 6 else 48 if len(names) <= 12 else 32 if len(names) <= 32 else 14
    label_font, side = font(min(14, cell - 3)), cell * len(names)
    labels = Image.new("RGB", (int(max(map(label_font.getlength, names))) + 8, side), "white")
    columns = labels.copy()
    for row, name in enumerate(names):
        for strip in (labels, columns):
            ImageDraw.Draw(strip).text((strip.width - 5, (row + 0.5) * cell), name, "black", label_font, anchor="rm")
    left, top = _MARGIN + labels.width, _MARGIN + 6
    width = max(left + side, int(font(15).getlength(title)) + 10) + 10
    picture = Image.new("RGB", (width, top + side + labels.width + _MARGIN), "white")
    colours = (255 + np.sqrt(shares)[..., None] * (_FULL_COLOUR - 255)).astype(np.uint8)
    picture.paste(Image.fromarray(colours).resize((side, side), Image.Resampling.NEAREST), (left, top))
    picture.paste(labels, (_MARGIN, top))
    picture.paste(columns.rotate(90, expand=True), (left, top + side))
    axis = Image.new("RGB", (side, _MARGIN), "white")
    ImageDraw.Draw(axis).text((side / 2, _MARGIN / 2), "true", "dimgray", font(14), anchor="mm")
    picture.paste(axis.rotate(90, expand=True), (0, top))
    draw = ImageDraw.Draw(picture)
    draw.text((width / 2, _MARGIN / 2), title, "black", font(15), anchor="mm")
    draw.text((left + side / 2, picture.height - _MARGIN / 2), "predicted", "dimgray", font(14), anchor="mm")
    draw.rectangle((left, top, left + side, top + side), outline="gray")
    for row, column in np.argwhere(counts > 0) if cell >= 32 else ():
        centre = (left + (column + 0.5) * cell, top + (row + 0.5) * cell)
        ink = "white" if shares[row, column] > 0.4 else "black"
        draw.text(centre, _brief(int(counts[row, column])), ink, font(10 if cell == 32 else 13), anchor="mm")
    return picture


def _brief(count: int) -> str:
    return f"{count / 1e6:.1f}M" if count >= 1e6 else f"{count // 1000}k" if count >= 1e4 else str(count)
