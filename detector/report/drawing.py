"""Boxes and labels on images."""

import colorsys
import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from detector.report.fonts import font, shortened

Colour = tuple[int, int, int]
CORRECT, WRONG, MISSED, IGNORED = (0, 200, 60), (235, 30, 30), (255, 220, 0), (170, 170, 170)


class Mark(NamedTuple):
    box: tuple[float, ...] | None  # without one, the text is listed in the corner
    text: str
    colour: Colour


def class_colour(label: int) -> Colour:
    """Steps of the golden angle keep neighbouring classes apart."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((0.58 + label * 0.381966) % 1, 0.8, 0.95))
    return red, green, blue


def label_text(name: str, score: float | None = None) -> str:
    return shortened(name) + ("" if score is None else f" {score:.2f}")


def draw_marks(
    pixels: np.ndarray, size: tuple[int, int], marks: Iterable[Mark], longest: int | None = None
) -> Image.Image:
    """Marks in the pixels of an image of `size`, drawn on a copy whose longer side is `longest`, or as it is."""
    scale = longest / max(size) if longest else 1
    picture = Image.fromarray(pixels).resize(
        (max(1, round(size[0] * scale)), max(1, round(size[1] * scale))), Image.Resampling.BILINEAR
    )
    draw, type_size = ImageDraw.Draw(picture), max(11, round(max(picture.size) / 50))
    placed = [
        (mark, np.sort(np.reshape(mark.box or (0, 0, 0, 0), (2, 2)) * scale, axis=0).ravel().tolist()) for mark in marks
    ]
    for mark, box in reversed(placed):
        if mark.box:
            draw.rectangle(box, outline=mark.colour, width=max(2, type_size // 6))
    taken: list[tuple[float, float, float, float]] = []
    for mark, (x0, y0, _, y1) in placed:
        width, height = font(type_size).getlength(mark.text) + 4, type_size + 4
        left = max(0, min(x0, picture.width - width))
        # Above the box, else in the first free line inside it. In a crowd a box goes without its text.
        lines = np.arange(y0 - height, min(y1 if mark.box else picture.height, picture.height - height) + 1, height)
        for top in lines[lines >= 0].tolist() if mark.text else ():
            if not any(
                left < right and other_left < left + width and top < bottom and other_top < top + height
                for other_left, other_top, right, bottom in taken
            ):
                taken.append((left, top, left + width, top + height))
                draw.rectangle(taken[-1], mark.colour)
                ink = "black" if np.dot(mark.colour, (0.3, 0.59, 0.11)) > 115 else "white"
                draw.text((left + 2, top + height / 2), mark.text, ink, font(type_size), anchor="lm")
                break
    return picture


def png_bytes(picture: Image.Image) -> bytes:
    picture.save(content := io.BytesIO(), "PNG", compress_level=3)
    return content.getvalue()


def contact_sheet(tiles: Sequence[Image.Image], columns: int = 4) -> Image.Image:
    width, rows = (
        max(tile.width for tile in tiles) + 8,
        [tiles[start : start + columns] for start in range(0, len(tiles), columns)],
    )
    tops = np.cumsum([0] + [max(tile.height for tile in row) + 8 for row in rows]).tolist()
    sheet = Image.new("RGB", (width * len(rows[0]), tops[-1]), "white")
    for row, top in zip(rows, tops, strict=False):
        for column, tile in enumerate(row):
            sheet.paste(tile, (column * width + 4, top + 4))
    return sheet


def captioned(picture: Image.Image, text: str, most_letters: int = 90) -> Image.Image:
    """With a line of text under it."""
    text = shortened(text, most_letters)
    sheet = Image.new("RGB", (max(picture.width, int(font(13).getlength(text)) + 8), picture.height + 22), "white")
    sheet.paste(picture)
    ImageDraw.Draw(sheet).text((4, picture.height + 11), text, "black", font(13), anchor="lm")
    return sheet
