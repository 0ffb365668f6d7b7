"""A small convolutional backbone of your own. It has no pretrained weights, so let all of it train.

detector train --data demo --backbone examples/own_backbone.py:own_backbone
    --unfreeze all --backbone-lr-scale 1 --layer-decay 1
"""

from itertools import pairwise

from torch import nn


def stage(inputs: int, outputs: int) -> nn.Module:
    """Halves the resolution. GroupNorm, unlike BatchNorm, gives the same result on any number of GPUs."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.GroupNorm(4, outputs), nn.GELU())


def own_backbone() -> nn.Module:
    """An nn.Sequential can be cut between its stages, so `--unfreeze 1` trains only the last."""
    return nn.Sequential(*(stage(*channels) for channels in pairwise((3, 16, 32, 64, 96))))
