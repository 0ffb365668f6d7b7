"""The user's own network as a backbone."""

from collections.abc import Mapping
from pathlib import Path

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from detector.config.code import Code
from detector.model.backbones import Backbone, ConvStage, WholeStage, wrong_weights
from detector.utils.errors import UserError

_TRIAL_SIDE = 256
_USUAL_MAPS = 3


class _AsMaps(nn.Module):
    """Makes a list of whatever a network returns."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = self.network(pixels)
        return [maps] if isinstance(maps, Tensor) else list(maps.values() if isinstance(maps, Mapping) else maps)


def build_own_backbone(code: Code, maps: int | None, weights: Path | None) -> Backbone:
    """An nn.Sequential can be cut between its layers. Any other network is one stage."""
    make = code.load()
    try:
        network = make()
    except Exception as error:
        raise code.failure(error, "failed") from None
    if not (isinstance(network, nn.Module) and list(network.parameters())):
        raise UserError(f"--backbone {code.spec} must return a torch.nn.Module that has parameters.")
    if weights:
        try:
            network.load_state_dict(timm.models.load_state_dict(str(weights)))
        except Exception as error:  # an unpickler fed a wrong file can raise anything
            raise wrong_weights(weights, code.spec, error) from None
    backbone = Backbone(
        getattr(network, "mean", IMAGENET_DEFAULT_MEAN), getattr(network, "std", IMAGENET_DEFAULT_STD), 1.0
    )
    groups = _stages(network.eval()) if type(network) is nn.Sequential else None
    outputs = _trial_run(code, groups or [_AsMaps(network)])
    if groups:
        # The head reads the last output at each size.
        kept = sorted({each.shape[2:]: index for index, each in enumerate(outputs)}.values())[-(maps or _USUAL_MAPS) :]
        backbone.stages = nn.ModuleList(ConvStage([group], index - 1 in kept) for index, group in enumerate(groups))
        outputs = [outputs[index] for index in kept]
    else:
        outputs = outputs[-(maps or _USUAL_MAPS) :]
        backbone.stages = nn.ModuleList([WholeStage(_AsMaps(network), len(outputs), nhwc=False)])
    backbone.channels = [each.shape[1] for each in outputs]
    backbone.strides = [round(_TRIAL_SIDE / each.shape[2]) for each in outputs]
    if backbone.strides != sorted(backbone.strides):
        raise UserError(f"--backbone {code.spec} must give its finest map first; the strides are {backbone.strides}.")
    backbone.multiple = backbone.strides[-1]
    return backbone.ready()


def _stages(network: nn.Sequential) -> list[nn.Module]:
    """A layer with no parameters, such as an activation, stays with the one before it."""
    groups: list[nn.Sequential] = []
    for layer in network:
        if not groups or (list(layer.parameters()) and list(groups[-1].parameters())):
            groups.append(nn.Sequential())
        groups[-1].append(layer)
    return list(groups)


@torch.no_grad()
def _trial_run(code: Code, stages: list[nn.Module]) -> list[Tensor]:
    """The output of each stage; or the maps of a network that is one."""
    outputs = [torch.zeros(1, 3, _TRIAL_SIDE, _TRIAL_SIDE)]
    try:
        for stage in stages:
            output = stage.eval()(outputs[-1])
            outputs += output if isinstance(stage, _AsMaps) else [output]
    except Exception as error:
        raise code.failure(error, f"failed on an image of {_TRIAL_SIDE} x {_TRIAL_SIDE}") from None
    if not (outputs[1:] and all(isinstance(each, Tensor) and each.ndim == 4 for each in outputs)):
        raise UserError(f"--backbone {code.spec} must give feature maps of shape (batch, channels, height, width).")
    return outputs[1:]
