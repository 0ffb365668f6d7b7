"""Knowing a picture again after it was resized or saved anew."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from detector.data.images import UNREADABLE, read_header, read_image

_SIDE, _FREQUENCIES = 64, 16
_COSINES = np.cos(np.pi * np.outer(np.arange(_FREQUENCIES), np.arange(_SIDE) + 0.5) / _SIDE)
_MOST_DIFFERENT_BITS = 40  # of 256. Unrelated pictures differ in about half
_ROWS_AT_ONCE = 1024


def perceptual_hashes(paths: Sequence[str]) -> np.ndarray:
    """(N, 32) uint8: the signs of each thumbnail's lowest DCT coefficients. Zeros for an unreadable image."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return np.packbits(np.array(list(pool.map(_signs, paths)), bool).reshape(-1, _FREQUENCIES**2), axis=1)


def _signs(path: str) -> np.ndarray:
    try:
        pixels = read_image(path, min(read_header(path)[:2]) / _SIDE)
    except UNREADABLE:
        return np.zeros((_FREQUENCIES, _FREQUENCIES), bool)
    thumbnail = Image.fromarray(pixels).convert("F").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    return _COSINES @ np.asarray(thumbnail) @ _COSINES.T > 0


def among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """(N,) which pictures are one of the known ones."""
    signs, others = (np.unpackbits(each, axis=1).astype(np.float32) * 2 - 1 for each in (hashes, known))
    least = _FREQUENCIES**2 - 2 * _MOST_DIFFERENT_BITS
    parts = np.array_split(signs, 1 + len(signs) // _ROWS_AT_ONCE)
    return np.concatenate([(part @ others.T >= least).any(1) for part in parts])
