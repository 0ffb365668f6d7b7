"""One object of one class: is it there, and where?"""

import dataclasses
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.config.settings import number
from detector.config.tasks import LocalizeSettings
from detector.data.loading.batch import Batch
from detector.data.records import Boxes, Records, areas
from detector.data.transforms.views import ResizePolicy
from detector.evaluation.detections import Detections
from detector.evaluation.matching import MATCH_IOU, overlaps
from detector.evaluation.metrics import all_point_ap, best_threshold, share
from detector.model.boxes import clipped, from_image_fractions, giou_loss, image_fractions, take
from detector.model.layers import WIDTH, Maps, Neck, flattened, mlp, standardised
from detector.tasks.base import Candidates, InputSpec, Judged, LossNormalizers, Matcher, MetricSums, Output, Task
from detector.tasks.grid import box_input_spec, cell_centres, decode_boxes
from detector.utils.errors import UserError


class LocalizeTask(Task):
    """On pooled features the head is two small networks. On a map, each cell offers a box and the head weighs them."""

    Settings = LocalizeSettings
    settings: LocalizeSettings
    primary_metric = "localization_ap"
    metric_names = ("localization_ap", "presence_accuracy", "presence_ap", "mean_iou", "iou_at_least_half")
    skips_nms = True
    column_titles: ClassVar = {
        "ap": "Presence AP",
        "precision": 'Share of "present" answers correct',
        "recall": "Share of present objects noticed",
    }

    def __init__(self, settings: LocalizeSettings, classes: int, maps: Maps) -> None:
        super().__init__(settings, classes, maps)
        if classes != 1:
            raise UserError(f"--task localize learns one class, and the data has {classes}. Name it with --classes.")
        self.neck = None if maps.pooled else Neck(maps, number(settings.grid_stride))
        self.presence = mlp(maps.values() if maps.pooled else WIDTH + maps.channels[-1], 1, settings.hidden_layers)
        self.box = mlp(maps.values() if maps.pooled else WIDTH, 4, settings.hidden_layers, 0.0 if maps.pooled else 1.5)
        self.attention = None if maps.pooled else nn.Linear(WIDTH, 1)

    @classmethod
    def input_spec(cls, settings: LocalizeSettings) -> InputSpec:
        spec = box_input_spec(settings)
        return dataclasses.replace(spec, maps=1, pooled=True) if settings.pooling == "average" else spec

    def chosen(self, records: Records) -> np.ndarray:
        """Images with at most one object. A lone difficult one is neither present nor absent."""
        everything = np.bincount(records.objects.image, minlength=len(records))
        return (everything <= 1) & (records.object_counts() == everything)

    def forward(self, maps: list[Tensor], batch: Batch) -> Output:
        if self.neck is None or self.attention is None:
            features = flattened(maps)
            raw = self.box(features).float().sigmoid()
            fractions = torch.cat([raw[:, :2] - raw[:, 2:] / 2, raw[:, :2] + raw[:, 2:] / 2], dim=1)
            return {"logit": self.presence(features).float()[:, 0], "box": from_image_fractions(fractions, batch.shape)}
        grid = self.neck(maps, batch.shape)
        cells, points = grid.flatten(2).mT, cell_centres((grid.shape[2], grid.shape[3]), batch.shape, grid.device)
        weights = self.attention(cells).float().softmax(1)
        boxes = decode_boxes(self.box(cells).float(), points, self.neck.stride)
        raw = functional.interpolate(maps[-1], grid.shape[2:]).flatten(2).mT
        evidence = torch.cat([standardised((weights * each).sum(1)) for each in (cells, raw)], dim=1)
        output = {"logit": self.presence(evidence).float()[:, 0], "box": (weights * boxes).sum(1)}
        return output | {"weights": weights[..., 0], "cell_boxes": boxes, "points": points}

    def targets(self, batch: Batch) -> dict[str, Tensor]:
        """Presence, and the box as fractions of the view: zeros where there is none, or the crop removed it."""
        there = batch.labels >= 0
        box = take(batch.boxes, there.int().argmax(1, True))[:, 0] * there.any(1, True)
        return {"labels": there.any(1).float(), "boxes": image_fractions(box, batch.shape)}

    def losses(self, output: Output, batch: Batch, normalizers: LossNormalizers) -> tuple[MetricSums, MetricSums]:
        present, fractions = self.targets(batch).values()
        box = from_image_fractions(fractions, batch.shape)
        errors = giou_loss(output["box"], box) + (image_fractions(output["box"], batch.shape) - fractions).abs().sum(1)
        if "weights" in output:
            # Each cell on the object learns the box by itself, and the weights learn to lie on its middle.
            offsets = (output["points"] - (box[:, None, :2] + box[:, None, 2:]) / 2) / (
                box[:, None, 2:] - box[:, None, :2] + 16
            )
            wanted = (-12 * offsets.square().sum(-1)).softmax(1)
            errors = errors + (
                wanted
                * (2 * giou_loss(output["cell_boxes"], box[:, None]) - 0.3 * output["weights"].clamp(min=1e-9).log())
            ).sum(1)
        terms = {
            "presence": functional.binary_cross_entropy_with_logits(output["logit"], present, reduction="sum")
            / normalizers.images,
            # By images, not objects: most steps hold few objects, and a lone one must not count for a whole batch.
            "box": (errors * present).sum() * 2 * self.settings.box_weight / normalizers.images,
        }
        return terms, {"confusion": self.confusion(present.long() - 1, (output["logit"] > 0).long() - 1, present >= 0)}

    def candidates(self, output: Output, batch: Batch) -> Candidates:
        scores = output["logit"].sigmoid()[:, None]
        return Candidates(
            clipped(output["box"], batch.shape)[:, None], scores, torch.zeros_like(scores, dtype=torch.long)
        )

    def _truth(self, records: Records, resize_policy: ResizePolicy) -> Boxes:
        """The objects as far as the views show them."""
        windows = np.array([resize_policy.view(*size).window for size in records.sizes.tolist()], float)[
            records.objects.image
        ]
        visible = records.objects.xyxy.clip(np.tile(windows[:, :2], 2), np.tile(windows[:, 2:], 2))
        return dataclasses.replace(records.objects, xyxy=visible)[areas(visible) > 0]

    def judge(self, detections: Detections, records: Records, resize_policy: ResizePolicy, match: Matcher) -> Judged:
        return super().judge(
            detections, dataclasses.replace(records, objects=self._truth(records, resize_policy)), resize_policy, match
        )

    def metrics(
        self, detections: Detections, records: Records, resize_policy: ResizePolicy, min_score: float | None
    ) -> dict[str, Any]:
        truth, scores = self._truth(records, resize_policy), detections.score  # one for each image, in order
        present, fit = np.isin(detections.image, truth.image), np.zeros(len(records))
        fit[truth.image] = overlaps(detections.xyxy[truth.image], truth.xyxy)
        if min_score is None:
            min_score = best_threshold(scores, present, len(truth))
        said = scores >= min_score
        figures = {"objects": len(truth), "ap": all_point_ap(scores, present, len(truth))}
        figures |= {
            "precision": share((said & present).sum(), said.sum()),
            "recall": share((said & present).sum(), len(truth)),
        }
        figures["localization_ap"] = all_point_ap(scores, fit >= MATCH_IOU, len(truth))
        return {
            "localization_ap": figures["localization_ap"],
            "presence_accuracy": float((said == present).mean()),
            "presence_ap": figures["ap"],
            "mean_iou": share(fit.sum(), len(truth)),
            "iou_at_least_half": share((fit >= MATCH_IOU).sum(), len(truth)),
            "min_score": min_score,
            "per_class": {records.classes[0]: figures},
        }
