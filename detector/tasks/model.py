"""A backbone, cut in two, and a task's head; and the file that holds them."""

import dataclasses
import inspect
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from detector.config.code import is_code
from detector.config.settings import TrainConfig, number
from detector.config.tasks import task_class, task_settings
from detector.data.loading.batch import Batch
from detector.data.transforms.augmentation import PixelAugmentation
from detector.data.transforms.views import ResizePolicy
from detector.model.backbones import Backbone, build_backbone
from detector.model.layers import ChannelScale, Maps, OutputLayer
from detector.model.own_backbone import build_own_backbone
from detector.runs.folder import model_file
from detector.runs.model_config import ModelConfig, not_a_model
from detector.runtime.seeding import seeded
from detector.tasks.base import InputSpec, Output, Task
from detector.utils.errors import UserError
from detector.utils.files import write_file


class Model(nn.Module):
    def __init__(self, config: ModelConfig, backbone_weights: Path | None = None) -> None:
        super().__init__()
        self.config, settings = config, task_settings(config.settings)
        kind = _checked_task(settings)
        spec, size = kind.input_spec(settings), number(settings.image_size)
        with seeded(settings.seed):
            self.backbone = _backbone(settings, spec, backbone_weights)
        self.pooled = spec.pooled
        fit = "square" if spec.fit == "whole" and self.backbone.is_fixed else spec.fit
        self.resize_policy = ResizePolicy(
            fit, size, self.backbone.multiple, self.backbone.crop_share, config.pixel_range
        )
        self.depth = len(self.backbone.stages)
        unfrozen = {"none": 0, "all": self.depth}.get(str(settings.unfreeze), settings.unfreeze)
        self.cut = self.depth - number(unfrozen)  # the stages before it are frozen
        if self.cut < 0:
            raise UserError(
                f"--unfreeze is {unfrozen}, but {settings.backbone} has {self.depth} stages. Use fewer, or `all`."
            )
        self.backbone.requires_grad_(True).stages[: self.cut].requires_grad_(False)
        if settings.layer_decay != 1:
            # Positions would learn next to nothing then, and resizing them has no repeatable gradient on CUDA.
            for name, parameter in self.backbone.named_parameters():
                parameter.requires_grad &= not name.endswith("embedding.pos_embed")
        self._has_depthwise = any(isinstance(each, nn.Conv2d) and each.groups > 1 for each in self.backbone.modules())
        self.scales = nn.ModuleList(ChannelScale(channels) for channels in self.backbone.channels)
        count_values = partial(self.backbone.count_values, self.resize_policy.shape(1, 1))
        self.maps = Maps(self.backbone.channels, self.backbone.strides, self.pooled, count_values)
        with seeded(settings.seed):
            self.task = kind(settings, len(config.classes), self.maps)
        self.task.to(memory_format=torch.channels_last)

    @property
    def has_own_code(self) -> bool:
        return is_code(self.config.settings.task) or is_code(self.config.settings.backbone)

    @property
    def pixel_augmentation(self) -> PixelAugmentation:
        """By default only where the backbone runs in every epoch anyway."""
        settings, is_usual = self.config.settings, not (self.cut or self.config.settings.augment)
        if self.resize_policy.fit == "regions":
            return PixelAugmentation()
        return PixelAugmentation(
            0.35 * is_usual if isinstance(settings.scale_jitter, str) else settings.scale_jitter,
            0.25 * is_usual if isinstance(settings.color_jitter, str) else settings.color_jitter,
            settings.mosaic,
            settings.own_code(settings.augment) if settings.augment else None,
        )

    @property
    def classes(self) -> tuple[str, ...]:
        return self.config.classes

    def forward(
        self, batch: Batch, backbone_dtype: torch.dtype = torch.float32, head_dtype: torch.dtype = torch.float32
    ) -> Output:
        """From a batch whose inputs are the frozen part's output, or pixels if nothing is frozen."""
        maps = [scale(each) for scale, each in zip(self.scales, self._maps(batch, backbone_dtype), strict=True)]
        with _computing_in(head_dtype, batch):
            return self.task(maps, batch)

    def at_cut(self, pixels: list[Tensor], backbone: nn.Module | None = None) -> list[Tensor]:
        """The frozen part's output. `backbone` may be a copy of this model's in another precision."""
        state = (backbone or self.backbone)(pixels, 0, self.cut)
        return _averaged(state) if self.pooled and self.cut == self.depth else state

    def _maps(self, batch: Batch, dtype: torch.dtype) -> list[Tensor]:
        if self.cut == self.depth:
            return batch.inputs
        # oneDNN's bf16 depthwise convolution can give garbage gradients on a map smaller than its kernel.
        with _computing_in(torch.float32 if self._has_depthwise and batch.boxes.is_cpu else dtype, batch):
            maps = self.backbone([each.float() for each in batch.inputs], self.cut, self.depth)
        return _averaged(maps) if self.pooled else maps

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Batch]) -> None:
        if any(each.any() for name, each in self.scales.named_buffers() if name.endswith("shift")):
            return  # inherited, with a head that is used to them
        moments = [[ChannelScale.moments(each) for each in self._maps(batch, torch.float32)] for batch in batches]
        for scale, column in zip(self.scales, zip(*moments, strict=True), strict=True):
            assert isinstance(scale, ChannelScale)
            scale.fit(torch.stack(column).sum(0))

    def inherit(self, earlier: "Model") -> list[str]:
        """Take an earlier model's backbone, and all of its head that fits; with other classes, no output layer.

        Returns the names of the head's other tensors that it has no match for.
        """
        try:
            self.backbone.load_state_dict(earlier.backbone.state_dict())
        except RuntimeError:
            was = earlier.config.settings
            raise UserError(
                f"--init: that model's backbone is {was.backbone} at {was.image_size} px, and does not fit this run's."
            ) from None
        own = self.task.state_dict()
        if (self.maps.channels, self.pooled) != (earlier.maps.channels, earlier.pooled):
            return list(own)
        self.scales.load_state_dict(earlier.scales.state_dict())
        if self.classes != earlier.classes:
            outputs = tuple(f"{name}." for name, each in self.task.named_modules() if isinstance(each, OutputLayer))
            own = {name: each for name, each in own.items() if not name.startswith(outputs)}
        fitting = {
            name: each
            for name, each in earlier.task.state_dict().items()
            if name in own and each.shape == own[name].shape
        }
        self.task.load_state_dict(fitting, strict=False)
        return [name for name in own if name not in fitting]

    def trained_state(self) -> dict[str, Tensor]:
        """All that differs from the pretrained backbone."""
        tensors: dict[str, Tensor] = {name: each for name, each in self.named_parameters() if each.requires_grad}
        tensors |= self.scales.state_dict(prefix="scales.") | self.task.state_dict(prefix="task.")
        return {name: each.detach().to("cpu", copy=True) for name, each in tensors.items()}

    def save(self, path: Path, min_score: float) -> None:
        tensors = {
            name: each.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, each in self.state_dict().items()
        }
        write_file(
            path, safetensors.torch.save(tensors, dataclasses.replace(self.config, min_score=min_score).metadata())
        )

    @classmethod
    def load(cls, run: str | Path, trust_code: bool = False) -> "Model":
        """From a run folder or its model file. Needs nothing else, and no network."""
        path = model_file(run)
        model = cls(ModelConfig.read(path, trust_code))
        try:
            model.load_state_dict(safetensors.torch.load_file(path))
        except (SafetensorError, RuntimeError) as error:
            raise not_a_model(path, error) from None
        return model.eval()


def _checked_task(settings: TrainConfig) -> type[Task]:
    kind = task_class(settings)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UserError(f"--task {settings.task} must be a subclass of detector.Task.")
    if inspect.isabstract(kind):
        raise UserError(f"--task {settings.task} lacks {' and '.join(sorted(kind.__abstractmethods__))}.")
    return kind


def _backbone(settings: TrainConfig, spec: InputSpec, weights: Path | None) -> Backbone:
    maps = settings.feature_maps if isinstance(settings.feature_maps, int) else spec.maps
    if is_code(settings.backbone):
        return build_own_backbone(settings.own_code(settings.backbone), maps, weights)
    return build_backbone(settings.backbone, maps, weights, number(settings.image_size), spec.blocks)


def _computing_in(dtype: torch.dtype, batch: Batch) -> AbstractContextManager:
    return nullcontext() if dtype == torch.float32 else torch.autocast(batch.boxes.device.type, dtype)


def _averaged(maps: list[Tensor]) -> list[Tensor]:
    return [each.mean((2, 3), keepdim=True) for each in maps]
