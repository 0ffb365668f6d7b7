"""Pretrained networks as a row of stages that can be cut anywhere."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import FeatureListNet, PretrainedCfg, VisionTransformer
from torch import Tensor, nn
from torchvision.models.detection import ssdlite320_mobilenet_v3_large

from detector.model.layers import Dense
from detector.model.weights import SSDLITE, TIMM_NAMES, timm_name
from detector.utils.errors import UserError

_ONEDNN_BLOCK = 16  # channels


class Backbone(nn.Module):
    """Stages pass a list of (B, C, H, W) tensors along: the maps kept for the head so far, then the working state.

    That list at any cut is what the feature store keeps. After the last stage only the head's maps are left.
    """

    stages: nn.ModuleList
    channels: list[int]  # of the head's maps
    strides: list[int]
    multiple: int  # of the input's sides
    is_fixed = False  # it takes only squares of the size that it was built for
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], crop_share: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1) * 255)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1) * 255)
        self.crop_share = crop_share

    def ready(self) -> "Backbone":
        """Call once its stages are in place."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                _subsample_first_if_narrow(layer)
        return self.eval().to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> "Backbone":
        """Always as at test time: no batch statistics, and no draws that a sample's seed does not fix."""
        return super().train(False)

    @property
    def may_have_idle_parameters(self) -> bool:
        """A network that is kept whole can hold layers that lead to none of the head's maps."""
        return isinstance(self.stages[0], WholeStage)

    @torch.no_grad()
    def count_values(self, shape: tuple[int, int]) -> int:
        """In the head's maps, for one view. The strides do not tell: some networks do not pad."""
        return sum(each.numel() for each in self([self.mean.new_zeros(1, 3, *shape)], 0, len(self.stages)))

    def for_inference(self, stop: int, dtype: torch.dtype) -> "Backbone":
        """A copy of the first stages in `dtype`."""
        twin = copy.deepcopy(self)
        twin.stages = twin.stages[:stop].to(dtype)
        return twin

    def forward(self, state: list[Tensor], start: int, stop: int) -> list[Tensor]:
        """Stages `start` to `stop - 1`. Stage 0 takes one tensor of uint8 pixels."""
        if start == 0 < stop:
            pixels = (state[0].float() - self.mean) / self.std
            state = [pixels.to(next(self.stages[0].parameters()).dtype, memory_format=torch.channels_last)]
        for stage in list(self.stages)[start:stop]:
            state = stage(state)
        return state


class ConvStage(nn.Module):
    def __init__(
        self, layers: Sequence[nn.Module], keeps_input: bool, takes_nhwc: bool = False, gives_nhwc: bool = False
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.keeps_input, self.takes_nhwc, self.gives_nhwc = keeps_input, takes_nhwc, gives_nhwc

    def forward(self, state: list[Tensor]) -> list[Tensor]:
        x = self.layers(state[-1].permute(0, 2, 3, 1) if self.takes_nhwc else state[-1])
        return [*(state if self.keeps_input else state[:-1]), x.permute(0, 3, 1, 2) if self.gives_nhwc else x]


class WholeStage(nn.Module):
    """A network that is no plain sequence of layers, so it cannot be cut inside."""

    def __init__(self, network: nn.Module, maps: int, nhwc: bool) -> None:
        super().__init__()
        self.network, self.maps, self.nhwc = network, maps, nhwc

    def forward(self, state: list[Tensor]) -> list[Tensor]:
        return [x.permute(0, 3, 1, 2) if self.nhwc else x for x in self.network(state[0])[-self.maps :]]


class _Block(nn.Module):
    """One transformer block. Its working state is the prefix tokens and the patch tokens laid out as a map."""

    def __init__(self, block: nn.Module, embedding: VisionTransformer | None, kept: bool, last: bool) -> None:
        super().__init__()
        self.block, self.embedding, self.kept, self.last = block, embedding, kept, last

    def forward(self, state: list[Tensor]) -> list[Tensor]:
        if self.embedding is not None:
            maps, tokens = [], self.embedding.forward_features(state[0])
            height, width = self.embedding.patch_embed.dynamic_feat_size(state[0].shape[2:])
        else:
            *maps, prefix, patches = state
            height, width = patches.shape[2:]
            tokens = torch.cat([prefix.flatten(2).mT, patches.flatten(2).mT], dim=1)
        if hasattr(self.block.attn, "fused_attn"):
            # On a CPU in bf16, plain matrix products beat torch's fused attention kernel by a third.
            self.block.attn.fused_attn = tokens.is_cuda or (
                tokens.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
            )
        tokens = self.block(tokens)
        patches = tokens[:, -height * width :].unflatten(1, (height, width))
        if self.kept:
            maps.append(nn.functional.layer_norm(patches, patches.shape[-1:]).permute(0, 3, 1, 2))
        return maps if self.last else [*maps, tokens[:, : -height * width].mT[..., None], patches.permute(0, 3, 1, 2)]


def build_backbone(name: str, maps: int | None, weights: Path | None, size: int = 224, blocks: int = 2) -> Backbone:
    """The backbone that gives its last `maps` feature maps, by default 3 or a transformer's `blocks`.

    Without `weights` it is untrained.
    """
    try:
        backbone = _ssdlite(maps, weights) if name == SSDLITE else _from_timm(name, maps or 0, weights, size, blocks)
    except UserError:
        raise
    except Exception as error:  # an unpickler fed a wrong file can raise anything
        if weights is None:
            raise
        raise wrong_weights(weights, name, error) from None
    return backbone.ready()


def wrong_weights(file: Path, backbone: str, error: Exception) -> UserError:
    cause = "it holds more than tensors" if "global" in str(error).lower() else " ".join(str(error).split())
    return UserError(f"{file} does not hold weights for {backbone}: {cause[:200]}. Check --weights and --backbone.")


def _subsample_first_if_narrow(layer: nn.Conv2d) -> None:
    """oneDNN overruns a buffer in the gradient of a strided 1 x 1 convolution on few channels: its issue 6035."""
    is_pointwise, (down, across) = layer.kernel_size == (1, 1) and layer.padding == (0, 0), layer.stride
    if is_pointwise and down * across > 1 and layer.in_channels < _ONEDNN_BLOCK * layer.groups:
        layer.stride = (1, 1)
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0][..., ::down, ::across])


def _from_timm(name: str, maps: int, weights: Path | None, size: int, blocks: int) -> Backbone:
    def create(file: Path | None, **options: Any) -> Any:
        overlay = {"file": str(file), "custom_load": False} if file else None
        return timm.create_model(timm_name(name), pretrained=bool(file), pretrained_cfg_overlay=overlay, **options)

    config = timm.get_pretrained_cfg(timm_name(name)) or PretrainedCfg()
    backbone = Backbone(config.mean, config.std, config.crop_pct)
    if timm.models.is_model_in_modules(timm_name(name), ("vision_transformer", "deit")):
        # Drawing first weights takes half a second, and they never train: pretrained ones replace them.
        _add_blocks(backbone, create(weights, num_classes=0, dynamic_img_size=True, weight_init="skip"), maps or blocks)
        return backbone
    options: dict[str, Any] = {"features_only": True}
    backbone.is_fixed = config.fixed_input_size
    if name not in TIMM_NAMES:
        try:
            multiple = max(create(None, **options).feature_info.reduction())
            side = max(1, round(size / multiple)) * multiple
            options |= {"img_size": side} if backbone.is_fixed else {}
            _add_stages(backbone, create(None, **options), maps or 3)
            with torch.no_grad():
                trial = backbone.eval()([torch.zeros(1, 3, side, side)], 0, len(backbone.stages))
            assert all(isinstance(each, Tensor) for each in trial), "its layers give lists"
        except (RuntimeError, AssertionError, TypeError, AttributeError) as error:
            cause = f" ({error})" if str(error) else ""
            raise UserError(
                f"--backbone {name} cannot serve: timm gives no feature maps for it at {size} px{cause}."
            ) from None
    _add_stages(backbone, create(weights, **options), maps or 3)
    return backbone


def _add_blocks(backbone: Backbone, network: VisionTransformer, maps: int) -> None:
    blocks = list(network.blocks)
    kept = list(range(len(blocks) - 1, -1, -3))[:maps]
    # What is left of the network embeds the patches. Every parameter that stays must take part in the loss.
    for name in ("blocks", "norm", "fc_norm", "attn_pool", "head"):
        setattr(network, name, nn.Identity())
    for parent in list(nn.ModuleList(blocks).modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, Dense.replacing(layer))
    backbone.stages = nn.ModuleList(
        _Block(block, network if index == 0 else None, index in kept, index == len(blocks) - 1)
        for index, block in enumerate(blocks)
    )
    backbone.multiple = network.patch_embed.patch_size[0]
    backbone.channels, backbone.strides = [network.embed_dim] * len(kept), [backbone.multiple] * len(kept)


def _add_stages(backbone: Backbone, network: nn.Module, maps: int) -> None:
    info = network.feature_info
    backbone.channels, backbone.strides = info.channels()[-maps:], info.reduction()[-maps:]  # type: ignore[union-attr, operator]
    backbone.multiple = max(backbone.strides)
    nhwc = str(getattr(network, "output_fmt", "")).endswith("NHWC")
    ends = [name.replace(".", "_") for name in info.module_name()]  # type: ignore[union-attr, operator]
    groups: list[list[nn.Module]] = [[]]
    for name, layer in _layers(network):
        groups[-1].append(layer)
        if name in ends:
            groups.append([])
    if len(groups) != len(ends) + 1:
        backbone.stages = nn.ModuleList([WholeStage(network, maps, nhwc)])
        return
    first_kept = len(ends) - len(backbone.channels)
    backbone.stages = nn.ModuleList(
        ConvStage(layers, index > first_kept, nhwc and index > 0, nhwc) for index, layers in enumerate(groups[:-1])
    )


def _layers(network: nn.Module) -> list[tuple[str, nn.Module]]:
    """The layers of timm's feature extractors that are known to run one after another; otherwise none."""
    if type(network) is FeatureListNet:
        return list(network.items())
    if type(network).__name__ in ("MobileNetV3Features", "EfficientNetFeatures"):
        stem = [(name, layer) for name, layer in network.named_children() if name != "blocks"]
        return stem + [(f"blocks_{name}", layer) for name, layer in network.get_submodule("blocks").named_children()]
    return []


def _ssdlite(maps: int | None, weights: Path | None) -> Backbone:
    network = ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None).backbone
    if weights:
        tensors = timm.models.load_state_dict(str(weights))
        network.load_state_dict(
            {name.removeprefix("backbone."): each for name, each in tensors.items() if not name.startswith("head.")}
        )
    backbone, maps = Backbone([0.5] * 3, [0.5] * 3, 1.0), maps or 6
    layers = [*network.features, *network.extra]
    backbone.stages = nn.ModuleList(
        ConvStage([layer], index > len(layers) - maps) for index, layer in enumerate(layers)
    )
    backbone.channels, backbone.strides = [672, 480, 512, 256, 256, 128][-maps:], [16, 32, 64, 128, 256, 512][-maps:]
    backbone.multiple = 32
    return backbone
