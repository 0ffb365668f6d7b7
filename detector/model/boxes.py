"""Box arithmetic on padded batches: fixed shapes, no loops, nothing that makes a GPU wait."""

import torch
from torch import Tensor

_TINY = 1e-6


def sides(boxes: Tensor) -> Tensor:
    """(..., 2) width and height."""
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]).clamp(min=0) * (boxes[..., 3] - boxes[..., 1]).clamp(min=0)


def _overlap_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    width = torch.minimum(first[..., 2], second[..., 2]) - torch.maximum(first[..., 0], second[..., 0])
    height = torch.minimum(first[..., 3], second[..., 3]) - torch.maximum(first[..., 1], second[..., 1])
    overlap = width.clamp(min=0) * height.clamp(min=0)
    return overlap, (area(first) + area(second) - overlap).clamp(min=_TINY)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Of boxes in matching places; the two broadcast."""
    overlap, union = _overlap_and_union(first, second)
    return overlap / union


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """(..., N, 4) and (..., M, 4) give (..., N, M)."""
    return iou(first[..., :, None, :], second[..., None, :, :])


def giou_loss(first: Tensor, second: Tensor) -> Tensor:
    overlap, union = _overlap_and_union(first, second)
    hull = torch.cat([torch.minimum(first, second)[..., :2], torch.maximum(first, second)[..., 2:]], dim=-1)
    return 2 - overlap / union - union / area(hull).clamp(min=_TINY)


def as_fractions(boxes: Tensor, frames: Tensor) -> Tensor:
    """Corners as fractions of their frames. They leave [0, 1] where a box sticks out."""
    corners = boxes.unflatten(-1, (2, 2)) - frames[..., None, :2]
    return (corners / sides(frames).clamp(min=_TINY)[..., None, :]).flatten(-2)


def from_fractions(fractions: Tensor, frames: Tensor) -> Tensor:
    return (fractions.unflatten(-1, (2, 2)) * sides(frames)[..., None, :] + frames[..., None, :2]).flatten(-2)


def image_fractions(boxes: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.stack([boxes[..., 0::2] / shape[1], boxes[..., 1::2] / shape[0]], dim=-1).flatten(-2)


def from_image_fractions(fractions: Tensor, shape: tuple[int, int]) -> Tensor:
    return torch.stack([fractions[..., 0::2] * shape[1], fractions[..., 1::2] * shape[0]], dim=-1).flatten(-2)


def clipped(boxes: Tensor, shape: tuple[int, int]) -> Tensor:
    x, y = boxes[..., 0::2].clamp(0, shape[1]), boxes[..., 1::2].clamp(0, shape[0])
    return torch.stack([x, y], dim=-1).flatten(-2)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """(B, N, ...) rows chosen by (B, K) indices."""
    return rows[torch.arange(len(rows), device=rows.device)[:, None], index]


def fast_nms(boxes: Tensor, scores: Tensor, count: int, threshold: float) -> Tensor:
    """(B, count) indices of the best boxes that no better one overlaps, then of the best others.

    Unlike NMS, a box that is itself dropped still drops others. That makes it one matrix operation.
    """
    scores, order = scores.topk(torch.sym_min(6 * count, scores.shape[1]), dim=1)
    best = take(boxes, order)
    repeats = pairwise_iou(best, best).triu(diagonal=1).amax(dim=1) > threshold
    rank = torch.arange(order.shape[1], device=order.device) + (1 << 30) * repeats.long()
    return order.gather(1, rank.topk(torch.sym_min(count, order.shape[1]), dim=1, largest=False).indices)
