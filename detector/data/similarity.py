"""Knowing a picture again after it was resized or saved anew."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from detector.data.images import UNREADABLE, read_header, read_image

_SIDE = 16
_LEAST_AGREEMENT = 0.8  # IoU of two hashes' set bits. Unrelated photographs have about a third
_ROWS_AT_ONCE = 1024


def difference_hashes(paths: Sequence[str]) -> np.ndarray:
    """(N, 32) uint8: where each picture's thumbnail gets brighter to the right. Zeros for one that cannot be read."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return np.packbits(np.array(list(pool.map(_brighter, paths)), bool).reshape(-1, _SIDE * _SIDE), axis=1)


def _brighter(path: str) -> np.ndarray:
    try:
        pixels = read_image(path, min(read_header(path)[:2]) / (2 * _SIDE))
    except UNREADABLE:
        return np.zeros((_SIDE, _SIDE), bool)
    thumbnail = Image.fromarray(pixels).convert("F").resize((_SIDE + 1, _SIDE), Image.Resampling.BILINEAR)
    return np.diff(np.asarray(thumbnail)) > 0.5  # not 0, which noise would decide in a flat area


def among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """(N,) which pictures are one of the known ones."""
    found, others = np.zeros(len(hashes), bool), np.unpackbits(known, axis=1).astype(np.float32)
    for start in range(0, len(hashes), _ROWS_AT_ONCE):
        bits = np.unpackbits(hashes[start : start + _ROWS_AT_ONCE], axis=1).astype(np.float32)
        shared = bits @ others.T
        either = bits.sum(1)[:, None] + others.sum(1) - shared
        found[start : start + len(bits)] = (shared > _LEAST_AGREEMENT * either).any(1)
    return found
