"""The R-CNN family: classify each proposed region and refine its box."""

import dataclasses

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
from detector.tasks.base import Candidates, InputSpec, LossNormalizers, MetricSums, Output, PrepareContext, Task, ratio
from detector.tasks.grid import GridTask, best_candidates
from detector.utils.errors import UserError

_BINS = 5
_BIN_CHANNELS = 48
_MARGIN = 0.15  # of a region's side, seen around it: a box that is too small must show what it misses
_JITTER = 0.12  # proposals fit training images too well to teach refinement as they are
_BOX_UNIT = 0.1  # a typical correction, as a share of the region's side
_REPEAT_IOU = 0.8  # proposals that overlap more are one


def _given(batch: Batch) -> Output:
    return {"regions": batch.regions, "given_labels": batch.region_labels, "given_targets": batch.region_targets}


class RegionTask(Task):
    Settings = RegionSettings
    settings: RegionSettings
    confusion_unit = "regions"

    def __init__(self, settings: RegionSettings, classes: int, maps: Maps) -> None:
        super().__init__(settings, classes, maps)
        self.proposer: GridTask | None = None
        self.neck: Neck | None = None
        self.takes_regions = settings.proposals != "learned"
        if settings.proposals == "learned":
            # The proposals' boxes are learned even where the classifier trains by itself.
            self.proposer = GridTask(dataclasses.replace(settings, box_weight=1.0), classes, maps)
            self.training_regions = number(settings.max_detections) // 2 + 1
            self.noise = 4 * self.training_regions
        elif settings.features == "roi":
            self.neck = Neck(maps, number(settings.grid_stride))
        if settings.features == "roi":
            self.narrow = Pointwise(WIDTH, _BIN_CHANNELS)
            box_inputs = _BINS * _BINS * _BIN_CHANNELS
            class_inputs = maps.channels[-1] + WIDTH + box_inputs
        else:
            class_inputs = box_inputs = maps.values()
        box_layers = settings.hidden_layers if settings.box_hidden_layers is None else settings.box_hidden_layers
        self.classifier = mlp(class_inputs, classes + 1, settings.hidden_layers)
        self.refiner = mlp(box_inputs, 4 * classes, box_layers)
        self.register_buffer("whole", torch.tensor([0.0, 0.0, 1.0, 1.0]), persistent=False)
        self.whole: Tensor

    @classmethod
    def input_spec(cls, settings: RegionSettings) -> InputSpec:
        if settings.features == "roi":
            return super().input_spec(settings)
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
        for_class, for_box = self._pooled(maps, output, batch) if "grid" in output else self._cropped(maps, batch)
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

    def _pooled(self, maps: list[Tensor], output: Output, batch: Batch) -> tuple[Tensor, Tensor]:
        regions, grid = output["regions"], output["grid"]
        surroundings = from_fractions(self.whole * (1 + 2 * _MARGIN) - _MARGIN, regions)
        layout = standardised(roi_align(self.narrow(grid), surroundings, batch.shape, _BINS).flatten(2))
        means = [standardised(roi_align(each, regions, batch.shape, 1).flatten(2)) for each in (maps[-1], grid)]
        return torch.cat([*means, layout / 2], dim=-1), layout

    def _cropped(self, maps: list[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        """The crops come as one row each, image after image; an image with no region brings one unused row."""
        real = batch.region_labels != PADDING
        crops = real.sum(1).clamp(min=1)
        rows = (crops.cumsum(0) - crops)[:, None] + real * torch.arange(real.shape[1], device=real.device)
        features = flattened(maps)[rows]
        return features, features

    def _targets(self, output: Output, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each region its true label and box, whether it counts, and the (B, R, M) IoU with every object."""
        overlaps = pairwise_iou(output["regions"], batch.boxes)
        best, owner = (overlaps * batch.counted[:, None]).max(-1)
        matched = torch.where(best >= MATCH_IOU, take(batch.labels, owner), NOTHING)
        given = output["given_labels"]
        labels = torch.where(given == UNLABELLED, matched, given)
        boxes = torch.where((given == UNLABELLED)[..., None], take(batch.boxes, owner), output["given_targets"])
        unsure = (labels == NOTHING) & ((overlaps * batch.ignored[:, None]).amax(-1) >= MATCH_IOU)
        return labels, boxes, (labels != PADDING) & ~unsure & (sides(output["regions"]) > 0).all(-1), overlaps

    def losses(self, output: Output, batch: Batch, normalizers: LossNormalizers) -> tuple[MetricSums, MetricSums]:
        labels, true_boxes, counted, overlaps = self._targets(output, batch)
        regions, logits, positive = output["regions"], output["logits"], counted & (labels >= 0)
        cross_entropy = functional.cross_entropy(
            logits.flatten(0, 1), labels.clamp(min=NOTHING).flatten() + 1, reduction="none"
        )
        fractions = output["fractions"].take_along_dim(labels.clamp(min=0)[..., None, None], dim=2)[:, :, 0]
        wanted = torch.where(positive[..., None], as_fractions(true_boxes, regions), 0)
        box_errors = functional.smooth_l1_loss(fractions, wanted, reduction="none", beta=0.02).sum(-1)
        normaliser = normalizers.images * regions.shape[1] if self.proposer is not None else normalizers.regions
        terms = {
            "region_class": (cross_entropy * counted.flatten()).sum() / normaliser,
            "region_box": (box_errors * positive).sum() * 2 * self.settings.box_weight / normaliser,
        }
        if self.proposer is not None:
            terms |= self.proposer.cell_losses(output, batch, normalizers).terms

        predicted = logits.argmax(-1) - 1
        fit = iou(from_fractions(fractions.detach(), regions), true_boxes)
        well_classified = counted & (predicted == labels)
        counts = {
            "confusion": self.confusion(labels, predicted, counted),
            "right": (well_classified & (~positive | (fit > MATCH_IOU))).sum(),
            "iou": (fit * (well_classified & positive)).sum(),
            "proposed": ((overlaps.amax(1) >= MATCH_IOU) & batch.counted).sum(),
            "objects": batch.counted.sum(),
        }
        return terms, counts

    def summary(self, counts: MetricSums) -> dict[str, float | None]:
        return {
            "region_accuracy": ratio(counts["right"], counts["confusion"].sum()),
            "mean_iou": ratio(counts["iou"], counts["confusion"].diagonal()[1:].sum()),
            "proposal_recall": ratio(counts["proposed"], counts["objects"]),
        }

    def candidates(self, output: Output, batch: Batch) -> Candidates:
        chances = output["logits"].softmax(-1)
        scores = chances[..., 1:] * (output["given_labels"] != PADDING)[..., None]
        if self.settings.one_class_per_region:
            scores = scores * (chances[..., 1:] == chances.amax(-1, keepdim=True))
        if "priors" in output:
            # The cell and the region judge from different evidence, and rank better together.
            scores = (scores * output["priors"].sigmoid()).sqrt()
        scores, rows, labels = best_candidates(scores, 5 * number(self.settings.max_detections))
        fractions = take(output["fractions"].flatten(1, 2), rows * self.classes + labels)
        return Candidates(
            clipped(from_fractions(fractions, take(output["regions"], rows)), batch.shape), scores, labels
        )
