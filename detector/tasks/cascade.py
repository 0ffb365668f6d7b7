"""The refined region head: two stages move each proposal's sides, and the score knows how well the box fits.

After Cascade R-CNN (Cai and Vasconcelos 2018), IoU-Net (Jiang et al. 2018) and Generalized Focal Loss (Li et al. 2020).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.config.settings import number
from detector.data.loading.batch import Batch
from detector.model.boxes import as_fractions, clipped, from_fractions, giou_loss, image_fractions, iou, take
from detector.model.layers import HIDDEN, WIDTH, Dense, Maps, mlp, near_zero
from detector.tasks.base import Candidates, LossNormalizers, MetricSums, Output
from detector.tasks.grid import best_candidates
from detector.tasks.region import LAYOUT_VALUES, RegionTargets, RegionTask, class_loss
from detector.utils.errors import UserError

_STAGES = 2
_SHIFTS = 17  # that a side may take, up to half the region's size either way


class Stage(nn.Module):
    def __init__(self, classes: int, channels: int, class_layers: int, box_layers: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(Dense(LAYOUT_VALUES + 4, HIDDEN), nn.LayerNorm(HIDDEN), nn.GELU())
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(HIDDEN), Dense(HIDDEN, HIDDEN), nn.GELU(), Dense(HIDDEN, HIDDEN))
            for _ in range(box_layers)
        )
        self.classifier = mlp(channels + WIDTH + HIDDEN, classes + 1, class_layers)
        # Not OutputLayers: they serve every class, so --init takes them over.
        self.sides, self.quality = Dense(HIDDEN, 4 * _SHIFTS), Dense(HIDDEN, 1)
        for layer in (self.sides, self.quality):
            near_zero(layer)

    def forward(self, means: list[Tensor], layout: Tensor, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits: of classes (B, R, C + 1), of each side's shifts (B, R, 4, shifts) and of box quality (B, R)."""
        hidden = self.embed(torch.cat([layout, places * 4 - 2], dim=-1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits = self.classifier(torch.cat([*means, hidden], dim=-1)).float()
        return logits, self.sides(hidden).float().unflatten(-1, (4, _SHIFTS)), self.quality(hidden).float()[..., 0]


class CascadeTask(RegionTask):
    """Each stage's outputs are stacked along the axis after the batch's."""

    shifts: Tensor

    def _add_branches(self, maps: Maps, box_layers: int) -> None:
        if self.proposer is None:
            raise UserError("--head refined needs learned proposals. For regions from outside use --head classic.")
        self.stages = nn.ModuleList(
            Stage(self.classes, maps.channels[-1], self.settings.hidden_layers, box_layers) for _ in range(_STAGES)
        )
        even = torch.linspace(-1, 1, _SHIFTS)
        self.register_buffer("shifts", (even + 3 * even**3) / 8, persistent=False)  # closest together around 0

    def forward(self, maps: list[Tensor], batch: Batch) -> Output:
        assert self.proposer is not None
        output = self._proposed(self.proposer(maps, batch), batch)
        regions, detail, results = output["regions"], self.narrow(output["grid"]), []
        for stage in self.stages:
            means, layout = self._pooled(regions, maps[-1], output["grid"], detail, batch)
            logits, side_logits, quality = stage(means, layout, image_fractions(regions, batch.shape))
            fractions = self.whole + (side_logits.softmax(-1) * self.shifts).sum(-1)
            results.append((regions, logits, side_logits, fractions, quality))
            regions = clipped(from_fractions(fractions.detach(), regions), batch.shape)
        names = ("stage_regions", "logits", "side_logits", "fractions", "quality")
        stacked = {name: torch.stack(column, 1) for name, *column in zip(names, *results, strict=True)}
        return output | stacked | {"boxes": regions}

    def losses(self, output: Output, batch: Batch, normalizers: LossNormalizers) -> tuple[MetricSums, MetricSums]:
        assert self.proposer is not None
        # The regions of all stages in one row, each judged by its own overlaps.
        regions, logits, side_logits, fractions, quality = (
            output[name].flatten(1, 2) for name in ("stage_regions", "logits", "side_logits", "fractions", "quality")
        )
        given = {"given_labels": output["given_labels"].repeat(1, _STAGES), "given_targets": regions}
        targets = self._targets(given | {"regions": regions}, batch)
        wanted = torch.where(targets.positive[..., None], as_fractions(targets.boxes, regions), self.whole)
        box_errors = (
            2 * functional.smooth_l1_loss(fractions, wanted, reduction="none", beta=0.01).sum(-1)
            + giou_loss(fractions, wanted)
            + 0.1 * distribution_focal_loss(side_logits, wanted - self.whole, self.shifts).sum(-1)
        )
        fit = iou(fractions.detach(), wanted)
        # Only the IoUs from 0.5 up count in any AP, so they get the whole range.
        quality_errors = functional.binary_cross_entropy_with_logits(
            quality, (2 * fit - 1).clamp(min=0), reduction="none"
        )
        count = output["regions"].shape[1]
        normalizer = normalizers.images * count * math.sqrt(_STAGES)
        terms = {
            "region_class": class_loss(logits, targets) / normalizer,
            "region_box": (box_errors * targets.positive).sum() * self.settings.box_weight / normalizer,
            "region_quality": (quality_errors * targets.positive).sum() / normalizer,
            **self.proposer.cell_losses(output, batch, normalizers).terms,
        }
        # Classes and boxes are counted on the last stage; what was proposed, on the first.
        last = RegionTargets(*(each[:, -count:] for each in targets))._replace(overlaps=targets.overlaps[:, :count])
        return terms, self._counts(logits[:, -count:], fit[:, -count:], last, batch)

    def candidates(self, output: Output, batch: Batch) -> Candidates:
        chances = self._class_scores(output["logits"].softmax(-1).mean(1))
        scores = chances * output["priors"].sigmoid() * output["quality"][:, -1, :, None].sigmoid()
        scores, rows, labels = best_candidates(scores, 5 * number(self.settings.max_detections))
        return Candidates(take(output["boxes"], rows), scores ** (1 / 3), labels)


def distribution_focal_loss(logits: Tensor, wanted: Tensor, values: Tensor) -> Tensor:
    """Cross-entropy with the two `values` beside each wanted one, weighted so that their mean is that one."""
    # How far each wanted value has come through each gap between values, from 0 to 1.
    passed = ((wanted[..., None] - values[:-1]) / values.diff()).clamp(0, 1)
    weights = functional.pad(passed, (1, 0), value=1) - functional.pad(passed, (0, 1))
    return -(weights * logits.log_softmax(-1)).sum(-1)
