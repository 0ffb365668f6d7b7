"""R-CNN as it is usually written: selective search, then every crop through the frozen backbone into linear layers.

An image gives up to 8 regions with an object and 16 without, and a test image its first 100. It gets bf16 too.
"""

import itertools
import math
import time
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as losses
from torchvision.ops import batched_nms, box_iou
from torchvision.transforms.v2 import functional

from contenders import MEAN, STD, Contest, mixed_precision, resnet18
from contenders.faster_rcnn import sample
from detector.data.images import read_image
from detector.data.proposals import selective_search
from detector.data.records import Records
from detector.model.boxes import as_fractions, from_fractions

_POSITIVES, _NEGATIVES, _CANDIDATES = 8, 16, 100
_WHOLE = torch.tensor([0.0, 0.0, 1.0, 1.0])


def _regions(records: Records, index: int) -> Tensor:
    return torch.from_numpy(selective_search(read_image(records.paths[index]), records.sizes[index])).float()


def compete(contest: Contest) -> Iterator[tuple[float, float]]:
    backbone, classes = resnet18(contest.weights).requires_grad_(False), len(contest.train.classes)
    backbone.fc, head = torch.nn.Identity(), torch.nn.Linear(512, 5 * classes + 1)
    optimiser = torch.optim.AdamW(head.parameters())

    def judge(image: Tensor, regions: Tensor) -> tuple[Tensor, Tensor]:
        crops = [functional.resize(image[:, y0:y1, x0:x1], [224, 224]) for x0, y0, x1, y1 in regions.int().tolist()]
        with mixed_precision():
            features = backbone(functional.normalize(torch.stack(crops), MEAN, STD))
        logits, corrections = head(features.float()).split([classes + 1, 4 * classes], dim=1)
        return logits, _WHOLE + 0.1 * corrections.view(-1, classes, 4)

    search, started = cache(lambda index: _regions(contest.train, index)), time.monotonic()
    for index in itertools.cycle(range(len(contest.train))):
        if (done := (time.monotonic() - started) / contest.seconds) >= 1:
            break
        (image, truth), regions = sample(contest.train, index), search(index)
        if not len(truth["boxes"]):
            continue
        best, owner = box_iou(regions, truth["boxes"]).max(1)
        hits, misses = (best >= 0.5).nonzero()[:_POSITIVES, 0], (best < 0.4).nonzero()[:_NEGATIVES, 0]
        labels = truth["labels"][owner[hits]]
        logits, fractions = judge(image, regions[torch.cat([hits, misses])])
        errors = fractions[torch.arange(len(hits)), labels - 1] - as_fractions(
            truth["boxes"][owner[hits]], regions[hits]
        )
        loss = losses.cross_entropy(logits, losses.pad(labels, (0, len(misses)))) + errors.abs().sum() / len(logits)
        optimiser.param_groups[0]["lr"] = 1e-3 * (1 + math.cos(math.pi * done)) / 2
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    spent = time.monotonic() - started

    @torch.no_grad()
    def found(index: int) -> tuple[Tensor, Tensor, Tensor]:
        regions = _regions(contest.test, index)[:_CANDIDATES]
        logits, fractions = judge(sample(contest.test, index)[0], regions)
        scores, labels = logits.softmax(1)[:, 1:].max(1)
        boxes = from_fractions(fractions[torch.arange(len(regions)), labels], regions)
        kept = batched_nms(boxes, scores, labels, 0.5)
        return boxes[kept], scores[kept], labels[kept]

    yield spent, contest.score(map(found, range(len(contest.test))))
