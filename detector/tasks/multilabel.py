"""Which classes are in the image."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from detector.config.tasks import MultilabelSettings
from detector.data.loading.batch import Batch
from detector.data.records import NOTHING, Boxes, Records
from detector.data.transforms.views import ResizePolicy
from detector.evaluation.detections import Detections
from detector.evaluation.matching import Matches
from detector.evaluation.metrics import all_point_ap, best_threshold, mean, share, voc07_ap
from detector.model.layers import Maps, flattened, mlp
from detector.tasks.base import Candidates, InputSpec, Judged, LossNormalizers, Matcher, MetricSums, Output, Task


def log_top_k(logits: Tensor, k: int, temperature: float) -> Tensor:
    """(B, k, C) log probabilities of k soft draws without replacement: each draw damps what it took."""
    draws = []
    for _ in range(k):
        draws.append(functional.log_softmax(logits / temperature, dim=-1))
        logits = logits + torch.log1p(-draws[-1].exp().clamp(max=1 - 1e-6))
    return torch.stack(draws, dim=1)


class MultilabelTask(Task):
    Settings = MultilabelSettings
    settings: MultilabelSettings
    primary_metric = "map"
    metric_names = ("map", "voc07_map", "precision_at_k", "recall_at_k", "f1")
    has_boxes = False
    skips_nms = True
    confusion_unit = "labels"

    def __init__(self, settings: MultilabelSettings, classes: int, maps: Maps) -> None:
        super().__init__(settings, classes, maps)
        self.gumbel = settings.loss == "gumbel"
        # The Gumbel loss only ranks, so it gets one more output to rank against: "no further class".
        self.head = mlp(maps.values(), classes + self.gumbel, settings.hidden_layers)
        self.noise = (classes + 1) * self.gumbel

    @classmethod
    def input_spec(cls, settings: MultilabelSettings) -> InputSpec:
        pooled = settings.pooling != "none"
        return InputSpec("center" if settings.center_crop else "whole" if pooled else "square", maps=1, pooled=pooled)

    def chosen(self, records: Records) -> np.ndarray:
        return (records.object_counts() > 0) | (not self.settings.drop_unlabelled)

    def forward(self, maps: list[Tensor], batch: Batch) -> Output:
        raw = self.head(flattened(maps)).float()
        return {"raw": raw, "logits": raw[:, :-1] - raw[:, -1:] if self.gumbel else raw}

    def targets(self, batch: Batch) -> dict[str, Tensor]:
        """(B, C) the multi-hot target, and the classes that are there only as "difficult"."""
        is_class = batch.labels[..., None] == torch.arange(self.classes, device=batch.labels.device)
        present = (is_class & batch.counted[..., None]).any(1)
        return {"labels": present, "ignored": is_class.any(1) & ~present}

    def losses(self, output: Output, batch: Batch, normalizers: LossNormalizers) -> tuple[MetricSums, MetricSums]:
        (present, unsure), logits = self.targets(batch).values(), output["logits"]
        if self.gumbel:
            loss = self._gumbel_loss(output["raw"], present, unsure, batch.noise)
        else:
            loss = (
                functional.binary_cross_entropy_with_logits(logits, present.float(), reduction="none") * ~unsure
            ).sum()
        # A missed class is confused with the likeliest wrong one; a wrong one that explains no miss, with nothing.
        said, labels = logits > 0, torch.arange(self.classes, device=logits.device).expand_as(logits)
        wrong, missed = said & ~present & ~unsure, present & ~said
        instead = torch.where(wrong.any(1, True), logits.masked_fill(~wrong, -1e9).argmax(1, True), NOTHING)
        unexplained = wrong & ~(missed.any(1, True) & (labels == instead))
        confusion = self.confusion(
            torch.where(present, labels, NOTHING), torch.where(missed, instead, labels), present | unexplained
        )
        return {"labels": loss / normalizers.images}, {"confusion": confusion}

    def _gumbel_loss(self, raw: Tensor, present: Tensor, unsure: Tensor, uniform: Tensor) -> Tensor:
        """Every true class must be drawn ahead of the wrong ones, and after them "no further class".

        The log of each class's own share keeps the head from collapsing onto the commonest class, as it does when only
        the total mass on true classes counts.
        """
        noisy = raw - (-uniform.clamp(min=1e-9).log()).log() if self.training else raw
        k, temperature = min(self.settings.top_k, self.classes), self.settings.temperature
        draws = log_top_k(noisy.masked_fill(functional.pad(unsure, (0, 1)), -1e4), k, temperature)
        drawn = draws.logsumexp(1)[:, :-1].clamp(max=0)
        rest = (noisy / temperature).masked_fill(functional.pad(present | unsure, (0, 1)), -1e4).log_softmax(-1)[:, -1]
        return -(drawn * present).sum() - rest.sum()

    def candidates(self, output: Output, batch: Batch) -> Candidates:
        scores, labels = output["logits"].sigmoid().sort(dim=1, descending=True)
        return Candidates(scores.new_zeros(*scores.shape, 4), scores, labels)

    def _tables(self, detections: Detections, records: Records) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(N, C) scores, which classes are present, and which pairs count."""
        scores, objects = np.zeros((len(records), self.classes)), records.objects
        scores[detections.image, detections.label] = detections.score
        present, there = np.zeros((2, *scores.shape), bool)
        there[objects.image, objects.label] = True
        present[objects.image[~objects.ignored], objects.label[~objects.ignored]] = True
        return scores, present, present | ~there

    def judge(self, detections: Detections, records: Records, resize_policy: ResizePolicy, match: Matcher) -> Judged:
        _, present, counted = self._tables(detections, records)
        places = (detections.image, detections.label)
        image, label = np.nonzero(present)
        truth = Boxes.of(image, np.zeros((len(image), 4)), label)
        said = np.zeros_like(present)
        said[places] = True
        return Judged(truth, Matches(present[places], ~counted[places], said[present]))

    def metrics(
        self, detections: Detections, records: Records, resize_policy: ResizePolicy, min_score: float | None
    ) -> dict[str, Any]:
        scores, present, counted = self._tables(detections, records)
        if min_score is None:
            min_score = best_threshold(scores[counted], present[counted], present.sum())
        said, k = (scores >= min_score) & counted, min(self.settings.top_k, self.classes)
        top = np.argsort(-np.where(counted, scores, -1), axis=1, kind="stable")[:, :k]
        hits, labelled = np.take_along_axis(present, top, axis=1).sum(1), present.any(1)
        per_class = {}
        for label, name in enumerate(records.classes):
            mine, images, right = counted[:, label], int(present[:, label].sum()), (said & present)[:, label].sum()
            per_class[name] = {
                "images": images,
                "voc07_ap": voc07_ap(scores[mine, label], present[mine, label], images),
                "ap": all_point_ap(scores[mine, label], present[mine, label], images),
                "precision": share(right, said[:, label].sum()),
                "recall": share(right, images),
            }
        return {
            "map": mean(each["ap"] for each in per_class.values()),
            "voc07_map": mean(each["voc07_ap"] for each in per_class.values()),
            "k": k,
            "precision_at_k": float(hits.mean() / k),
            "recall_at_k": mean(hits[labelled] / present.sum(1)[labelled]),
            "f1": share(2 * (said & present).sum(), said.sum() + present.sum()),
            "min_score": min_score,
            "per_class": per_class,
        }
