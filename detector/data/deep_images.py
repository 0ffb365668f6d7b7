"""Images of more than 8 bits a channel: their true values, the range that they span, and their 8-bit form."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import ExifTags, Image

PixelRange = tuple[float, float]  # the values that become black and white in an image of more than 8 bits

_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_NO_DATA = 1e30  # maps mark their gaps with the largest float
_DEEP_LAYOUT = re.compile(r"(RGB[AaX]?|LA|[RGBA]);16[BLN]")

# Pillow has no mode for 16-bit colour and keeps only the high bytes; the libraries that do better need torch or have
# no ppc64le wheel. So this module reads and edits `tile`, the decoding plan that Pillow documents for plugin writers.


def _raw_mode(tile: Sequence[Any]) -> str:
    arguments = tile[3]
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def is_deep_colour(image: Any) -> bool:
    """Whether Pillow would cut the image to 8 bits. Once it is loaded, that has happened."""
    if image.format not in ("PNG", "TIFF", "PPM") or image.mode not in ("RGB", "RGBA") or not image.tile:
        return False
    if image.format == "PPM":
        return image.tile[0][0] != "raw" and image.tile[0][3][-1] > 255
    return bool(_DEEP_LAYOUT.fullmatch(_raw_mode(image.tile[0])))


def is_deep(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16") or is_deep_colour(image)


def deep_values(image: Any) -> np.ndarray:
    """(H, W) grey, or (H, W, 3 or 4) uint16 colour."""
    if not is_deep_colour(image):
        return np.asarray(image)
    if image.format == "PPM":
        return _ppm_values(image)
    if _raw_mode(image.tile[0]) == "LA;16B":  # four bytes a pixel, as in 8-bit RGBA
        return _decoded(image, ["RGBA"]).view(">u2")[..., [0, 0, 0, 1]].astype(np.uint16)
    if image.tile[0][0] == "libtiff" and image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
        raise ValueError(
            "it is a compressed 16-bit TIFF with a plane for each colour; save it interleaved or uncompressed"
        )
    # Told that the byte order is the other one, the decoder keeps the low bytes.
    native = "L" if np.little_endian else "B"
    modes = [_raw_mode(tile).replace("a", "A").replace("N", native) for tile in image.tile]
    swapped = [mode[:-1] + ("B" if mode.endswith("L") else "L") for mode in modes]
    return _decoded(image, modes).astype(np.uint16) << 8 | _decoded(image, swapped)


def _decoded(image: Any, raw_modes: Sequence[str]) -> np.ndarray:
    """The image's file decoded afresh, with a raw mode for each tile."""
    image.fp.seek(0)
    again: Any = Image.open(image.fp, formats=[image.format])
    for index, (tile, mode) in enumerate(zip(again.tile, raw_modes, strict=True)):
        fields = (*tile[:3], (mode, *tile[3][1:]) if isinstance(tile[3], tuple) else mode)
        again.tile[index] = fields if type(tile) is tuple else type(tile)(*fields)  # a named tuple from Pillow 11
    return np.asarray(again)


def _ppm_values(image: Any) -> np.ndarray:
    """Scaled so that the declared maximum is 65535, as Pillow scales a grey one."""
    decoder, _, offset, arguments = image.tile[0]
    count = 3 * image.width * image.height
    image.fp.seek(offset)
    if decoder == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", image.fp.read()).split()[:count], np.float64)
    else:
        data = image.fp.read(2 * count)
        values = np.frombuffer(data, ">u2", len(data) // 2)
    if len(values) < count:
        raise OSError("image file is truncated")
    values = (values * (65535 / arguments[-1])).round().clip(0, 65535)
    return values.astype(np.uint16).reshape(image.height, image.width, 3)


def to_8_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """uint8 of the same shape. With no range, white is the top of the least even bit depth that holds the image."""
    if values.shape[2:] == (4,):
        return np.dstack([to_8_bits(values[..., :3], pixel_range), to_8_bits(values[..., 3], None)])
    floats = values.astype(np.float32)
    if pixel_range:
        black, white = pixel_range
        floats = np.nan_to_num(floats, nan=black).clip(black, white) - black
        return (floats * (255 / (white - black))).round().astype(np.uint8)
    floats = np.nan_to_num(floats)
    peak = max(float(floats.max()), 1.0)
    white = peak if values.dtype.kind == "f" else max(255, 4 ** np.ceil(np.log2(peak + 1) / 2) - 1)
    return (floats.clip(0) * (255 / white)).round().astype(np.uint8)


def robust_extremes(values: np.ndarray) -> PixelRange | None:
    """An image's darkest and brightest values but for dead and hot pixels, or None if it holds no data."""
    floats = np.atleast_3d(values)[..., :3].astype(np.float32)
    is_data = np.abs(floats) < _NO_DATA
    if not is_data.any():
        return None
    return -_brightest(np.where(is_data, -floats, -np.inf)), _brightest(np.where(is_data, floats, -np.inf))


def _brightest(values: np.ndarray) -> float:
    """The highest value that a whole 2 x 2 patch reaches, or that many pixels do.

    A percentile alone would take a few small objects on a dark field for hot pixels.
    """
    rows = np.minimum(values[1:], values[:-1])
    patch = np.minimum(rows[:, 1:], rows[:, :-1]).max(initial=-np.inf)
    data = values[values > -np.inf]
    rank = min(max(32 * values.shape[2], len(data) // 500), (len(data) + 1) // 2)
    return float(max(patch, np.partition(data, -rank)[-rank]))


def common_range(extremes: Sequence[PixelRange]) -> PixelRange:
    """One range for images with these extremes. The odd image with glare does not widen it."""
    lows, highs = zip(*extremes, strict=True)
    black, white = float(np.quantile(lows, 0.03, method="nearest")), float(np.quantile(highs, 0.97, method="nearest"))
    # Where it costs little contrast, the sensor's own range leaves room for later images and keeps the picture's look.
    if 0 <= black <= white / 2:
        black = 0.0
        white = next((float(usual) for usual in _USUAL_WHITES if 0.6 * usual <= white <= usual), white)
    return (black, white) if black < white else (min(black, 0.0), max(white, 1.0))
