"""The R-CNN family: classify each proposed region and refine its box."""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from detector.config.settings import number
from detector.config.tasks import RegionSettings
from detector.data.images import read_image
from detector.data.loading.batch import Batch
from detector.data.proposals import ProposalFile, SearchCache, as_regions, selective_search
from detector.data.records import NOTHING, PADDING, UNLABELLED, Records
from detector.evaluation.matching import MATCH_IOU
from detector.model.boxes import as_fractions, clipped, fast_nms, from_fractions, iou, pairwise_iou, sides, take
from detector.model.layers import WIDTH, Maps, Neck, Pointwise, flattened, mlp, roi_align, standardised
from detector.tasks.base import (
    DETECTION_METRICS,
    Candidates,
    InputSpec,
    LossNormalizers,
    MetricSums,
    Output,
    PrepareContext,
    Task,
    ratio,
)
from detector.tasks.grid import GridTask, best_candidates, box_input_spec
from detector.utils.errors import UserError

_BINS = 5
_BIN_CHANNELS = 48
LAYOUT_VALUES = _BINS * _BINS * _BIN_CHANNELS
_MARGIN = 0.15  # of a region's side, seen around it: a box that is too small must show what it misses
_JITTER = 0.12  # proposals fit training images too well to teach refinement as they are
_BOX_UNIT = 0.1  # a typical correction, as a share of the region's side
_REPEAT_IOU = 0.8  # proposals that overlap more are one


class RegionTargets(NamedTuple):
    labels: Tensor  # (B, R)
    boxes: Tensor  # (B, R, 4)
    counted: Tensor  # (B, R) it is real, and does not lie on a difficult object
    overlaps: Tensor  # (B, R, M) its IoU with every object

    @property
    def positive(self) -> Tensor:
        return self.counted & (self.labels >= 0)


def class_loss(logits: Tensor, targets: RegionTargets) -> Tensor:
    wanted = targets.labels.clamp(min=NOTHING).flatten() + 1
    return (functional.cross_entropy(logits.flatten(0, 1), wanted, reduction="none") * targets.counted.flatten()).sum()


def _given(batch: Batch) -> Output:
    return {"regions": batch.regions, "given_labels": batch.region_labels, "given_targets": batch.region_targets}


class RegionTask(Task):
    Settings = RegionSettings
    settings: RegionSettings
    metric_names = (*DETECTION_METRICS, "region_accuracy", "proposal_recall")
    confusion_unit = "regions"

    def __init__(self, settings: RegionSettings, classes: int, maps: Maps) -> None:
        super().__init__(settings, classes, maps)
        self.proposer: GridTask | None = None
        self.neck: Neck | None = None
        self.takes_regions = settings.proposals != "learned"
        if settings.proposals == "learned":
            # The proposals' boxes are learned even where the classifier trains by itself.
            self.proposer = GridTask(dataclasses.replace(settings, box_weight=1.0, select_by="auto"), classes, maps)
            self.training_regions = number(settings.max_detections) // 2 + 1
            self.noise = 4 * self.training_regions
        elif settings.features == "roi":
            self.neck = Neck(maps, number(settings.grid_stride))
        if settings.features == "roi":
            self.narrow = Pointwise(WIDTH, _BIN_CHANNELS)
        box_layers = settings.hidden_layers if settings.box_hidden_layers is None else settings.box_hidden_layers
        self._add_branches(maps, box_layers)
        self.register_buffer("whole", torch.tensor([0.0, 0.0, 1.0, 1.0]), persistent=False)
        self.whole: Tensor

    def _add_branches(self, maps: Maps, box_layers: int) -> None:
        if self.settings.features == "roi":
            class_inputs, box_inputs = maps.channels[-1] + WIDTH + LAYOUT_VALUES, LAYOUT_VALUES
        else:
            class_inputs = box_inputs = maps.values()
        self.classifier = mlp(class_inputs, self.classes + 1, self.settings.hidden_layers)
        self.refiner = mlp(box_inputs, 4 * self.classes, box_layers)

    @classmethod
    def input_spec(cls, settings: RegionSettings) -> InputSpec:
        if settings.features == "roi":
            return box_input_spec(settings)
        if settings.proposals == "learned":
            raise UserError("--features crop needs regions to cut out: add --proposals given or selective-search.")
        return InputSpec("regions", maps=1, pooled=settings.pooling != "none")

    def prepared(self, records: Records, context: PrepareContext) -> Records:
        source = self.settings.proposals
        if source == "given":
            if not len(records.regions):
                raise UserError("--proposals given: this data has no regions. Use learned, selective-search or a file.")
            return records
        if source == "learned":
            regions = []
        elif source == "selective-search":
            kept, paths, digests = (
                SearchCache(context.cache, context.pixel_range),
                records.paths.tolist(),
                context.digests,
            )

            def search(index: int) -> None:
                kept.write(
                    digests[index],
                    selective_search(read_image(paths[index], 1, context.pixel_range), records.sizes[index]),
                )

            context.share(
                "Selective search", search, [at for at, each in enumerate(digests) if not kept.path(each).exists()]
            )
            regions = [kept.read(digest)[: self.settings.max_regions] for digest in digests]
        else:
            regions = list(map(ProposalFile(source).of, records.paths.tolist()))
        return dataclasses.replace(records, regions=as_regions(regions))

    def regions_of(self, pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """A new image comes with no regions, so a model that was given its regions gets them from selective search."""
        if self.proposer is not None:
            return super().regions_of(pixels, size)
        return selective_search(pixels, size)[: self.settings.max_regions]

    def targets(self, batch: Batch) -> dict[str, Tensor]:
        if self.proposer is not None:
            return super().targets(batch)
        labels, boxes, _, _ = self._targets(_given(batch), batch)
        fractions = as_fractions(boxes, batch.regions) * (labels >= 0)[..., None]
        if self.neck is not None:
            return {"labels": labels.clamp(min=NOTHING) + 1, "boxes": fractions, "regions": batch.regions}
        # A row for each crop, as the features have; an image with no region has one, of nothing.
        crops = (labels != PADDING) | (torch.arange(labels.shape[1], device=labels.device) == 0)
        return {"labels": labels[crops].clamp(min=NOTHING) + 1, "boxes": fractions[crops]}

    def forward(self, maps: list[Tensor], batch: Batch) -> Output:
        if self.proposer is not None:
            output = self._proposed(self.proposer(maps, batch), batch)
        else:
            output = _given(batch) | ({"grid": self.neck(maps, batch.shape)} if self.neck is not None else {})
        if "grid" in output:
            means, for_box = self._pooled(
                output["regions"], maps[-1], output["grid"], self.narrow(output["grid"]), batch
            )
            for_class = torch.cat([*means, for_box / 2], dim=-1)
        else:
            for_class = for_box = self._cropped(maps, batch)
        corrections = self.refiner(for_box).float().unflatten(-1, (self.classes, 4))
        return output | {
            "logits": self.classifier(for_class).float(),
            "fractions": self.whole + _BOX_UNIT * corrections,
        }

    def _proposed(self, output: Output, batch: Batch) -> Output:
        boxes, logits = clipped(output["cell_boxes"].detach(), batch.shape), output["cell_logits"].detach()
        count = self.training_regions if self.training else number(self.settings.max_detections)
        cells = fast_nms(boxes, logits.amax(-1), count, threshold=_REPEAT_IOU)
        regions = take(boxes, cells)
        if self.training:
            shifts = batch.noise.unflatten(1, (-1, 4))[:, : cells.shape[1]] * 2 - 1
            regions = clipped(from_fractions(self.whole + _JITTER * shifts, regions), batch.shape)
        unlabelled = torch.full_like(cells, UNLABELLED)
        return output | {
            "regions": regions,
            "priors": take(logits, cells),
            "given_labels": unlabelled,
            "given_targets": regions,
        }

    def _pooled(
        self, regions: Tensor, last_map: Tensor, grid: Tensor, detail: Tensor, batch: Batch
    ) -> tuple[list[Tensor], Tensor]:
        """What is in each region on average, and how `detail` is laid out in and around it."""
        surroundings = from_fractions(self.whole * (1 + 2 * _MARGIN) - _MARGIN, regions)
        layout = standardised(roi_align(detail, surroundings, batch.shape, _BINS).flatten(2))
        means = [standardised(roi_align(each, regions, batch.shape, 1).flatten(2)) for each in (last_map, grid)]
        return means, layout

    def _cropped(self, maps: list[Tensor], batch: Batch) -> Tensor:
        """The crops come as one row each, image after image; an image with no region brings one unused row."""
        real = batch.region_labels != PADDING
        crops = real.sum(1).clamp(min=1)
        rows = (crops.cumsum(0) - crops)[:, None] + real * torch.arange(real.shape[1], device=real.device)
        return flattened(maps)[rows]

    def _targets(self, output: Output, batch: Batch) -> RegionTargets:
        overlaps = pairwise_iou(output["regions"], batch.boxes)
        best, owner = (overlaps * batch.counted[:, None]).max(-1)
        matched = torch.where(best >= MATCH_IOU, take(batch.labels, owner), NOTHING)
        given = output["given_labels"]
        labels = torch.where(given == UNLABELLED, matched, given)
        boxes = torch.where((given == UNLABELLED)[..., None], take(batch.boxes, owner), output["given_targets"])
        unsure = (labels == NOTHING) & ((overlaps * batch.ignored[:, None]).amax(-1) >= MATCH_IOU)
        counted = (labels != PADDING) & ~unsure & (sides(output["regions"]) > 0).all(-1)
        return RegionTargets(labels, boxes, counted, overlaps)

    def losses(self, output: Output, batch: Batch, normalizers: LossNormalizers) -> tuple[MetricSums, MetricSums]:
        labels, true_boxes, _, _ = targets = self._targets(output, batch)
        regions, logits, positive = output["regions"], output["logits"], targets.positive
        fractions = output["fractions"].take_along_dim(labels.clamp(min=0)[..., None, None], dim=2)[:, :, 0]
        wanted = torch.where(positive[..., None], as_fractions(true_boxes, regions), 0)
        box_errors = functional.smooth_l1_loss(fractions, wanted, reduction="none", beta=0.02).sum(-1)
        normaliser = normalizers.images * regions.shape[1] if self.proposer is not None else normalizers.regions
        terms = {
            "region_class": class_loss(logits, targets) / normaliser,
            "region_box": (box_errors * positive).sum() * 2 * self.settings.box_weight / normaliser,
        }
        if self.proposer is not None:
            terms |= self.proposer.cell_losses(output, batch, normalizers).terms
        fit = iou(from_fractions(fractions.detach(), regions), true_boxes)
        return terms, self._counts(logits, fit, targets, batch)

    def _counts(self, logits: Tensor, fit: Tensor, targets: RegionTargets, batch: Batch) -> MetricSums:
        """`fit` is the IoU of each region's final box with its true one."""
        (labels, _, counted, overlaps), positive, predicted = targets, targets.positive, logits.argmax(-1) - 1
        well_classified = counted & (predicted == labels)
        return {
            "confusion": self.confusion(labels, predicted, counted),
            "right": (well_classified & (~positive | (fit > MATCH_IOU))).sum(),
            "iou": (fit * (well_classified & positive)).sum(),
            "proposed": ((overlaps.amax(1) >= MATCH_IOU) & batch.counted).sum(),
            "objects": batch.counted.sum(),
        }

    def summary(self, counts: MetricSums) -> dict[str, float | None]:
        return {
            "region_accuracy": ratio(counts["right"], counts["confusion"].sum()),
            "mean_iou": ratio(counts["iou"], counts["confusion"].diagonal()[1:].sum()),
            "proposal_recall": ratio(counts["proposed"], counts["objects"]),
        }

    def _class_scores(self, chances: Tensor) -> Tensor:
        """(B, R, C) from probabilities whose first is "nothing"."""
        scores = chances[..., 1:]
        return scores * (scores == chances.amax(-1, keepdim=True)) if self.settings.one_class_per_region else scores

    def candidates(self, output: Output, batch: Batch) -> Candidates:
        chances = output["logits"].softmax(-1)
        scores = self._class_scores(chances) * (output["given_labels"] != PADDING)[..., None]
        if "priors" in output:
            # The cell and the region judge from different evidence, and rank better together.
            scores = (scores * output["priors"].sigmoid()).sqrt()
        scores, rows, labels = best_candidates(scores, 5 * number(self.settings.max_detections))
        fractions = take(output["fractions"].flatten(1, 2), rows * self.classes + labels)
        return Candidates(
            clipped(from_fractions(fractions, take(output["regions"], rows)), batch.shape), scores, labels
        )
