"""Dense prediction: each cell of the feature map says whether it holds an object, which one, and its box."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from detector.config.settings import number
from detector.config.tasks import BoxSettings, GridSettings
from detector.data.loading.batch import Batch
from detector.data.records import NOTHING
from detector.model.boxes import area, centres, clipped, giou_loss, image_fractions, iou, pairwise_iou, sides, take
from detector.model.layers import WIDTH, Maps, Neck, OutputLayer, mlp
from detector.tasks.base import (
    DETECTION_METRICS,
    Candidates,
    InputSpec,
    LossNormalizers,
    MetricSums,
    Output,
    Task,
    ratio,
)

_CELLS_PER_OBJECT = 8  # about how many hold a typical object
_DIRECT_SCALE = 0.2  # slows the shortcut from backbone to classes, which has many inputs
_PRIOR = 0.01
_ALIGNED_CELLS = 10  # the most that hold one object
_ALIGNED_QUALITY = 5  # about what their target scores add up to


class Assignment(NamedTuple):
    owner: Tensor  # (B, cells) the row of the object that a cell holds
    held: Tensor  # (B, cells) whether it holds one
    unsure: Tensor  # (B, cells) it lies on a difficult object or a crowd, and holds no other

    def cells_of_objects(self, batch: Batch) -> Tensor:
        """(B, M) how many cells hold each object."""
        return torch.zeros_like(batch.boxes[..., 0]).scatter_add_(1, self.owner, self.held.float())


class CellLosses(NamedTuple):
    terms: dict[str, Tensor]
    assignment: Assignment
    labels: Tensor  # (B, cells) of the object that a cell holds
    fit: Tensor  # (B, cells) the IoU of its box with that object's


def box_input_spec(settings: BoxSettings) -> InputSpec:
    """A transformer's early blocks know best where an object ends, so the refined heads read them too."""
    return InputSpec("center" if settings.center_crop else "whole", blocks=2 if settings.head == "classic" else 4)


def cell_centres(grid: tuple[int, int], shape: tuple[int, int], device: torch.device) -> Tensor:
    """(cells, 2) x and y in the pixels of a view of `shape`, row by row."""
    y, x = (
        (torch.arange(cells, device=device) + 0.5) * (side / cells) for cells, side in zip(grid, shape, strict=True)
    )
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1).flatten(0, 1)


def assign(batch: Batch, grid: tuple[int, int], cells: str, conflict: str) -> Assignment:
    """A cell holds the object whose centre lies in it; with `nearby` also one whose middle covers the cell's centre."""
    points, middles = cell_centres(grid, batch.shape, batch.boxes.device), centres(batch.boxes)
    cell_height, cell_width = (side / count for side, count in zip(batch.shape, grid, strict=True))
    row = (middles[..., 1] / cell_height).long().clamp(0, grid[0] - 1)
    column = (middles[..., 0] / cell_width).long().clamp(0, grid[1] - 1)
    at_centre = (
        torch.arange(len(points), device=points.device)[:, None] == (row * grid[1] + column)[:, None]
    )  # (B, cells, M)
    dx, dy = ((points[:, None, axis] - middles[:, None, :, axis]).abs() for axis in (0, 1))
    width, height = sides(batch.boxes)[:, None].unbind(-1)
    inside = (dx < width / 2) & (dy < height / 2)
    wanted = at_centre
    if cells != "center":
        wanted = wanted | (
            inside & (dx < (width / 4).clamp(min=cell_width)) & (dy < (height / 4).clamp(min=cell_height))
        )
    wanted = wanted & batch.counted[:, None]
    cost = (
        dx**2 + dy**2 if conflict == "nearest" else area(batch.boxes)[:, None] * (1 if conflict == "smallest" else -1)
    )
    held = wanted.any(-1)
    return Assignment(
        torch.where(wanted, cost, math.inf).argmin(-1), held, (inside & batch.ignored[:, None]).any(-1) & ~held
    )


@torch.no_grad()
def assign_aligned(
    batch: Batch, grid: tuple[int, int], logits: Tensor, boxes: Tensor
) -> tuple[Assignment, Tensor, Tensor]:
    """Task-aligned assignment (TOOD, Feng et al. 2021): an object goes to the cells on it that predict it best.

    Also returns, as (B, cells), each cell's alignment as a share of its object's best, and that object's best IoU.
    """
    offsets = (cell_centres(grid, batch.shape, boxes.device)[:, None] - centres(batch.boxes)[:, None]).abs()
    # An object smaller than a cell must still reach one.
    cell_side = max(side / count for side, count in zip(batch.shape, grid, strict=True))
    inside = (offsets < (sides(batch.boxes)[:, None] / 2).clamp(min=0.6 * cell_side)).all(-1)  # (B, cells, M)
    overlaps = pairwise_iou(boxes, batch.boxes)
    scores = logits.sigmoid().take_along_dim(batch.labels.clamp(min=0)[:, None], 2)
    alignment = (scores.sqrt() * overlaps**6 + 1e-20) * (inside & batch.counted[:, None])
    ranked = alignment.topk(min(_ALIGNED_CELLS, alignment.shape[1]), dim=1).values
    wanted = (alignment >= ranked[:, -1:]) & (alignment > 0)
    owner, held = torch.where(wanted, overlaps, -1).argmax(-1), wanted.any(-1)
    shares = alignment.gather(2, owner[..., None])[..., 0] / ranked[:, 0].gather(1, owner).clamp(min=1e-30)
    unsure = (inside & batch.ignored[:, None]).any(-1) & ~held
    return Assignment(owner, held, unsure), shares * held, (overlaps * wanted).amax(1).gather(1, owner)


def quality_focal_loss(logits: Tensor, labels: Tensor, held: Tensor, quality: Tensor) -> Tensor:
    """(B, cells). A cell's score should be the quality of its box, so that better boxes rank higher."""
    is_true = (labels[..., None] == torch.arange(logits.shape[-1], device=labels.device)) & held[..., None]
    wanted = is_true * quality[..., None]
    misses = (logits.sigmoid() - wanted) ** 2
    return (functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none") * misses).sum(-1)


def target_tensor(batch: Batch, grid: tuple[int, int], assignment: Assignment, fractions: bool) -> Tensor:
    """(B, rows, columns, 1 + 4 + 1): objectness, box, class. An empty cell is all zeros."""
    boxes = take(batch.boxes, assignment.owner)
    boxes = image_fractions(boxes, batch.shape) if fractions else boxes
    labels = take(batch.labels, assignment.owner)[..., None]
    return (torch.cat([torch.ones_like(labels), boxes, labels], dim=-1) * assignment.held[..., None]).unflatten(1, grid)


def decode_boxes(raw: Tensor, points: Tensor, stride: float) -> Tensor:
    """From the log distances to the four sides, taken from the cell's far edge so that a box may miss its centre."""
    reach = (raw.clamp(max=8).exp() - 0.5) * stride
    corner = points - reach[..., :2]
    return torch.cat([corner, torch.maximum(points + reach[..., 2:], corner + 0.01)], dim=-1)


def best_candidates(scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The best of (B, N, C) scores, as (B, count) scores, rows and labels."""
    best, places = scores.flatten(1).topk(torch.sym_min(count, scores.shape[1] * scores.shape[2]), dim=1)
    return best, places // scores.shape[2], places % scores.shape[2]


class GridTask(Task):
    Settings = GridSettings
    settings: GridSettings
    metric_names = DETECTION_METRICS
    confusion_unit = "cells of the grid"

    def __init__(self, settings: GridSettings, classes: int, maps: Maps) -> None:
        super().__init__(settings, classes, maps)
        self.neck = Neck(maps, number(settings.grid_stride))
        bias = torch.tensor([math.log(_PRIOR / (1 - _PRIOR))] * classes + [1.0] * 4)
        self.head = mlp(WIDTH, classes + 4, settings.hidden_layers, bias)
        # The backbone tells classes apart better than the neck can learn to from a few hundred images.
        self.direct = OutputLayer(maps.channels[-1], classes)

    @classmethod
    def input_spec(cls, settings: GridSettings) -> InputSpec:
        return box_input_spec(settings)

    def forward(self, maps: list[Tensor], batch: Batch) -> Output:
        grid = self.neck(maps, batch.shape)
        raw = self.head(grid.flatten(2).mT).float()
        points = cell_centres(grid.shape[2:], batch.shape, grid.device)
        boxes = decode_boxes(raw[..., self.classes :], points, self.neck.stride)
        direct = self.direct(maps[-1].permute(0, 2, 3, 1)).float().permute(0, 3, 1, 2)
        direct = functional.interpolate(direct, grid.shape[2:]).flatten(2).mT
        return {"grid": grid, "cell_logits": raw[..., : self.classes] + direct * _DIRECT_SCALE, "cell_boxes": boxes}

    def cell_losses(self, output: Output, batch: Batch, normalizers: LossNormalizers) -> CellLosses:
        logits, boxes = output["cell_logits"], output["cell_boxes"]
        grid, units = (output["grid"].shape[2], output["grid"].shape[3]), self.settings.grid_box_loss
        is_aligned = self.settings.cells == "aligned"
        if is_aligned:
            assignment, shares, best_fit = assign_aligned(batch, grid, logits, boxes)
        else:
            assignment = assign(batch, grid, self.settings.cells, self.settings.conflict)
        owner, held, unsure = assignment
        targets = target_tensor(batch, grid, assignment, fractions=units == "fractions").flatten(1, 2)
        true_boxes, labels = targets[..., 1:5], targets[..., 5].long()
        guessed = image_fractions(boxes, batch.shape) if units == "fractions" else boxes
        fit = iou(guessed.detach(), true_boxes)
        if is_aligned:
            weights, quality = 0.25 * held + shares, shares * best_fit
            class_weights = ~unsure * (_CELLS_PER_OBJECT / _ALIGNED_QUALITY)
        else:
            # An object with four times the cells weighs only twice as much, so that small ones are not drowned.
            cells_of_owner = assignment.cells_of_objects(batch).gather(1, owner)
            weights, quality = held * (_CELLS_PER_OBJECT / cells_of_owner.clamp(min=1)).sqrt(), fit
            class_weights = torch.where(held, weights, ~unsure)
        class_loss = (quality_focal_loss(logits, labels, held, quality) * class_weights).sum()
        box_errors = 2 * giou_loss(guessed, true_boxes) if units == "giou" else (guessed - true_boxes).abs().sum(-1)
        box_loss = (
            (box_errors * weights).sum() * self.settings.box_weight / (max(batch.shape) if units == "pixels" else 1)
        )
        normaliser = _CELLS_PER_OBJECT * normalizers.objects
        terms = {"cell_class": class_loss / normaliser, "cell_box": box_loss / normaliser}
        return CellLosses(terms, assignment, labels, fit)

    def losses(self, output: Output, batch: Batch, normalizers: LossNormalizers) -> tuple[MetricSums, MetricSums]:
        terms, (_, held, unsure), labels, fit = self.cell_losses(output, batch, normalizers)
        best, predicted = output["cell_logits"].detach().max(-1)
        predicted = torch.where(best.sigmoid() > 0.3, predicted, NOTHING)
        confusion = self.confusion(torch.where(held, labels, NOTHING), predicted, ~unsure)
        right = held & (predicted == labels)
        return terms, {"confusion": confusion, "iou_and_cells": torch.stack([(fit * right).sum(), right.float().sum()])}

    def summary(self, counts: MetricSums) -> dict[str, float | None]:
        return {"mean_iou": ratio(*counts["iou_and_cells"])}

    def candidates(self, output: Output, batch: Batch) -> Candidates:
        scores, cells, labels = best_candidates(
            output["cell_logits"].sigmoid(), 10 * number(self.settings.max_detections)
        )
        return Candidates(clipped(take(output["cell_boxes"], cells), batch.shape), scores, labels)
