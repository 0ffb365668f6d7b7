"""The frozen stages of a backbone, which compute what the store keeps."""

import dataclasses
import hashlib
import threading
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from detector.data.loading.batch import Batch
from detector.features.cache import backbone_name
from detector.tasks.model import Model


class FrozenBackbone:
    """The stages before the cut, in the precision that they run in."""

    def __init__(self, model: Model, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self.stored_dtype = torch.float16 if dtype == torch.float32 else dtype
        self.batch_size = 4 if device.type == "cpu" else 32
        self._backbone: nn.Module | None = None
        self._lock = threading.Lock()

    @cached_property
    def cache_key(self) -> dict[str, Any]:
        """Everything but the image that changes a stored feature."""
        model, digest = self.model, hashlib.sha256()
        for tensor in (
            model.backbone.mean,
            model.backbone.std,
            *model.backbone.stages[: model.cut].state_dict().values(),
        ):
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return {
            "backbone": backbone_name(model.config.settings),
            "weights": digest.hexdigest(),
            "frozen_stages": model.cut,
            "maps": len(model.backbone.channels),
            "pooled": model.pooled and model.cut == model.depth,
            "framing": {name: value for name, value in vars(model.resize_policy).items() if value is not None},
            "precision": f"{self.device.type} {str(self.dtype).removeprefix('torch.')}",
        }

    def _ready(self) -> nn.Module:
        with self._lock:
            if self._backbone is None:
                self._backbone = self.model.backbone.for_inference(self.model.cut, self.dtype)
            return self._backbone

    @torch.no_grad()
    def exact(self, pixels: Tensor) -> list[Tensor]:
        """The state at the cut, for (V, 3, H, W) uint8 pixels."""
        chunks = pixels.to(self.device, non_blocking=self.device.type == "cuda").split(self.batch_size)
        parts = [self.model.at_cut([chunk], self._ready()) for chunk in chunks]
        return parts[0] if len(parts) == 1 else [torch.cat(column) for column in zip(*parts, strict=True)]

    def stored_bytes(self, shape: tuple[int, int]) -> int:
        """The size of one view's entry."""
        return (
            sum(each.numel() for each in self.exact(torch.zeros(1, 3, *shape, dtype=torch.uint8)))
            * self.stored_dtype.itemsize
        )

    def as_stored(self, pixels: Tensor) -> list[Tensor]:
        """The same as the store keeps it.

        Batches are padded to one size, so no image's result depends on its company.
        """
        spare = -len(pixels) % self.batch_size
        padded = torch.cat([pixels, pixels[:1].expand(spare, -1, -1, -1)]) if spare else pixels
        return [each[: len(pixels)].to(self.stored_dtype) for each in self.exact(padded)]

    def encode(self, batch: Batch) -> Batch:
        """The batch on the device, with streamed pixels turned into what the store would hold."""
        batch = batch.to(self.device)
        if not self.model.cut or batch.inputs[0].dtype != torch.uint8:
            return batch
        inputs = [each.contiguous(memory_format=torch.channels_last) for each in self.as_stored(batch.inputs[0])]
        return dataclasses.replace(batch, inputs=inputs)
