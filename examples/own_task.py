"""A small detector of your own: each cell near an object's centre gives its class and its box.

detector train --data demo --task examples/own_task.py:OwnTask --backbone resnet18 --width 96
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from detector import Batch, Candidates, LossNormalizers, Maps, OutputLayer, Task, TrainConfig, setting

Tensors = dict[str, Tensor]


class OwnTask(Task):
    @dataclass(frozen=True, kw_only=True)
    class Settings(TrainConfig):
        width: int = setting(64, limits=(8, 1024), architecture=True, head_only=True)
        """Channels of the head."""
        radius: float = setting(0.25, limits=(0.05, 0.5), head_only=True)
        """How far from an object's centre a cell may lie, as a share of the object's size."""

    def __init__(self, settings: Settings, classes: int, maps: Maps) -> None:
        super().__init__(settings, classes, maps)
        width, self.stride = settings.width, maps.strides[0]
        self.inputs = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in maps.channels)
        self.mix = nn.Sequential(nn.GroupNorm(1, width), nn.GELU(), nn.Conv2d(width, width, 3, padding=1), nn.GELU())
        self.scores, self.sides = OutputLayer(width, classes), OutputLayer(width, 4)

    def forward(self, maps: list[Tensor], batch: Batch) -> Tensors:
        size = maps[0].shape[2:]
        grid = sum(functional.interpolate(layer(each), size) for layer, each in zip(self.inputs, maps, strict=True))
        cells = self.mix(grid).flatten(2).mT  # (B, cells, width)
        y, x = torch.meshgrid(*(torch.arange(side, device=cells.device) + 0.5 for side in size), indexing="ij")
        points = torch.stack([x, y], -1).flatten(0, 1) * self.stride
        reach = (self.sides(cells).float() + 1).exp() * self.stride
        boxes = torch.cat([points - reach[..., :2], points + reach[..., 2:]], -1)
        return {"logits": self.scores(cells).float() - 4, "boxes": boxes, "points": points}

    def losses(self, output: Tensors, batch: Batch, normalizers: LossNormalizers) -> tuple[Tensors, Tensors]:
        centres, sizes = (batch.boxes[..., :2] + batch.boxes[..., 2:]) / 2, batch.boxes[..., 2:] - batch.boxes[..., :2]
        reach = (sizes * self.settings.radius).clamp(min=self.stride / 2)
        distances = ((output["points"][:, None] - centres[:, None]).abs() / reach[:, None]).amax(-1)  # (B, cells, M)
        distance, owner = distances.masked_fill(~batch.counted[:, None], torch.inf).min(-1)
        is_near, labels = distance <= 1, batch.labels.gather(1, owner).clamp(min=0)
        wanted = functional.one_hot(labels, self.classes) * is_near[..., None]
        errors = generalized_box_iou_loss(output["boxes"], batch.boxes.take_along_dim(owner[..., None], 1))
        class_loss = sigmoid_focal_loss(output["logits"], wanted.float(), reduction="sum")
        return {"class": class_loss / normalizers.objects, "box": (errors * is_near).sum() / normalizers.objects}, {}

    def candidates(self, output: Tensors, batch: Batch) -> Candidates:
        scores, labels = output["logits"].sigmoid().max(-1)
        return Candidates(output["boxes"], scores, labels)
