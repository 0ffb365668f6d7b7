"""Which images make up each step. It depends on the seed and the epoch, never on ranks, workers or restarts."""

import math

import numpy as np


def steps_per_epoch(images: int, batch_size: int) -> int:
    return math.ceil(images / batch_size)


def epoch_batches(shapes: np.ndarray, batch_size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """Every image once, in batches that are mostly of one shape. `shapes` numbers each image's input shape."""
    random = np.random.default_rng([seed, epoch])
    order = random.permutation(len(shapes))
    order = order[np.argsort(shapes[order], kind="stable")]
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    return [batches[index] for index in random.permutation(len(batches))]


def microbatches(images: np.ndarray, shapes: np.ndarray, most: int) -> list[np.ndarray]:
    """`images` in groups of one shape and at most `most` members."""
    groups = [images[shapes[images] == shape] for shape in np.unique(shapes[images])]
    return [group[start : start + most] for group in groups for start in range(0, len(group), most)]


def rank_microbatches(
    batch: np.ndarray, shapes: np.ndarray, rank: int, ranks: int, accumulate: int
) -> list[np.ndarray]:
    """One rank's share of a batch, as forward passes. There may be none."""
    share = np.array_split(batch, ranks)[rank]
    return microbatches(share, shapes, max(1, math.ceil(len(share) / accumulate)))
