"""Layers that several tasks share. None uses batch statistics."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 128
HIDDEN = 256
_TO_ONEDNN = 2  # a dilation means nothing to a 1 x 1 kernel, but without one torch gives a lone thread's to MKL
_LEAST_FOR_ONEDNN = 30_000  # input values; with fewer, its setting up costs more than it saves


@dataclass(frozen=True)
class Maps:
    """The feature maps that a head reads, finest first."""

    channels: list[int]
    strides: list[int]
    pooled: bool  # each map is averaged to 1 x 1
    unpooled_values: Callable[[], int]  # runs the backbone, so only a head that needs it asks

    def values(self) -> int:
        """How many numbers they hold for a square input."""
        return sum(self.channels) if self.pooled else self.unpooled_values()


class ChannelScale(nn.Module):
    """Brings each channel to zero mean and unit variance, by figures measured once before training.

    A head learns much faster from such features, and unlike batch normalisation this is the same on any number of
    ranks.
    """

    gain: Tensor
    shift: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("gain", torch.ones(channels, 1, 1))
        self.register_buffer("shift", torch.zeros(channels, 1, 1))

    @staticmethod
    def moments(features: Tensor) -> Tensor:
        """(3, C) count, sum and sum of squares."""
        values = features.transpose(0, 1).flatten(1).cpu().double()
        return torch.stack([(values**power).sum(1) for power in range(3)])

    def fit(self, moments: Tensor) -> None:
        mean, square = moments[1:] / moments[0]
        variance = (square - mean**2).clamp(min=0)
        # The floor keeps a channel that the few images never woke from being blown up.
        gain = (variance + 0.1 * variance.median() + 1e-3 * square.mean() + 1e-12).rsqrt()
        self.gain.copy_(gain.float().view(-1, 1, 1))
        self.shift.copy_((-mean * gain).float().view(-1, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        cells = features.permute(0, 2, 3, 1).float()
        return torch.addcmul(self.shift.flatten(), cells, self.gain.flatten()).permute(0, 3, 1, 2)


def _suits_onednn(values: Tensor) -> bool:
    """Whether to take a float32 product away from MKL, which runs at little over half oneDNN's speed on AMD's cores."""
    is_eager_cpu = values.is_cpu and not torch.compiler.is_compiling()
    return is_eager_cpu and values.dtype == torch.float32 and values.numel() >= _LEAST_FOR_ONEDNN


class Dense(nn.Linear):
    """A linear layer that a CPU may run as a 1 x 1 convolution."""

    @classmethod
    def replacing(cls, layer: nn.Linear) -> "Dense":
        dense = cls(layer.in_features, layer.out_features, device="meta")
        dense.weight, dense.bias = layer.weight, layer.bias
        return dense

    def forward(self, values: Tensor) -> Tensor:
        if not _suits_onednn(values):
            return super().forward(values)
        rows = values.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        answers = functional.conv2d(rows, self.weight[..., None, None], self.bias, dilation=_TO_ONEDNN)
        return answers.permute(0, 2, 3, 1).reshape(*values.shape[:-1], -1)


class Pointwise(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1)

    def forward(self, values: Tensor) -> Tensor:
        return functional.conv2d(values, self.weight, self.bias, dilation=_TO_ONEDNN if _suits_onednn(values) else 1)


class OutputLayer(Dense):
    """The last layer of a branch, with near-zero initialisation. --init on other classes does not take it over."""

    def reset_parameters(self) -> None:
        near_zero(self)


def near_zero(layer: nn.Linear) -> None:
    nn.init.normal_(layer.weight, std=1e-3)
    nn.init.zeros_(layer.bias)


def mlp(inputs: int, outputs: int, hidden_layers: int, bias: Tensor | float = 0.0) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(hidden_layers):
        layers += [Dense(inputs, HIDDEN), nn.LayerNorm(HIDDEN), nn.GELU()]
        inputs = HIDDEN
    last = OutputLayer(inputs, outputs)
    last.bias.data += bias
    return nn.Sequential(*layers, last)


def standardised(values: Tensor) -> Tensor:
    """Each row at zero mean and unit variance, so that one learning rate suits every backbone."""
    return functional.layer_norm(values, values.shape[-1:])


def flattened(maps: list[Tensor]) -> Tensor:
    """(B, all values) of the maps."""
    return torch.cat([standardised(each.flatten(1)) for each in maps], dim=1)


def conv_block(dilation: int = 1, kernel: int = 3) -> nn.Sequential:
    conv = nn.Conv2d(WIDTH, WIDTH, kernel, padding=dilation * (kernel // 2), dilation=dilation, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(8, WIDTH), nn.GELU())


class Neck(nn.Module):
    """Joins the backbone's maps into one (B, WIDTH, rows, columns) grid whose cells see far enough to size a box."""

    def __init__(self, maps: Maps, wanted_stride: int) -> None:
        super().__init__()
        options = [maps.strides[0] // 2, *maps.strides] if wanted_stride < 12 else maps.strides
        self.stride = min(options, key=lambda stride: abs(math.log(stride / wanted_stride)))
        self.projections = nn.ModuleList(
            self._projection(*each) for each in zip(maps.channels, maps.strides, strict=True)
        )
        # A map more than twice as coarse as the grid is stretched the rest of the way.
        self.stretches = maps.strides[-1] > min(2 * self.stride, 32)
        self.context = nn.Linear(maps.channels[-1], WIDTH)
        self.blocks = nn.ModuleList(conv_block(dilation) for dilation in (1, 2, 4))

    def _projection(self, channels: int, stride: int) -> nn.Sequential:
        norm = nn.GroupNorm(8, WIDTH)
        if stride > self.stride:
            return nn.Sequential(Pointwise(channels, 4 * WIDTH), nn.PixelShuffle(2), norm)
        step = round(self.stride / stride)
        return nn.Sequential(nn.Conv2d(channels, WIDTH, step, step) if step > 1 else Pointwise(channels, WIDTH), norm)

    def grid(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Rows and columns for an input of this height and width."""
        return (shape[0] + self.stride - 1) // self.stride, (shape[1] + self.stride - 1) // self.stride

    def forward(self, maps: list[Tensor], shape: tuple[int, int]) -> Tensor:
        grid = self.context(standardised(maps[-1].mean((2, 3))))[..., None, None]
        projected = [projection(features) for projection, features in zip(self.projections, maps, strict=True)]
        size = self.grid(shape) if self.stretches else projected[0].shape[2:]
        for each in projected:  # unpadded convolutions and odd strides leave maps that do not fit, too
            grid = grid + (each if each.shape[2:] == size else functional.interpolate(each, size))
        for block in self.blocks:
            grid = grid + block(grid)
        return grid


def roi_align(features: Tensor, boxes: Tensor, shape: tuple[int, int], bins: int) -> Tensor:
    """(B, R, bins, bins, C) from (B, C, H, W) features of an image of `shape` and (B, R, 4) boxes in its pixels.

    RoIAlign with infinitely many samples a bin. Bilinear weights factor into rows and columns, so it is two matrix
    products: much faster on a CPU than torchvision's kernel, and repeatable on a GPU, where that one is not.
    """
    batch, channels, height, width = features.shape
    rows = _bin_weights(boxes[..., 1::2] * (height / shape[0]), height, bins)  # (B, R, bins, H)
    columns = _bin_weights(boxes[..., 0::2] * (width / shape[1]), width, bins)
    cells = features.permute(0, 2, 3, 1)
    if bins == 1:
        return ((rows.mT * columns).flatten(2) @ cells.flatten(1, 2))[:, :, None, None]
    strips = (columns.flatten(1, 2) @ cells.transpose(1, 2).flatten(2)).view(batch, -1, bins, height, channels)
    return (rows[:, :, None] @ strips).transpose(2, 3)


def _bin_weights(spans: Tensor, cells: int, bins: int) -> Tensor:
    start, length = spans[..., :1], (spans[..., 1:] - spans[..., :1]).clamp(min=0.05)
    edges = start + length * (torch.arange(bins + 1, device=spans.device) / bins)
    offsets = (edges[..., None] - (torch.arange(cells, device=spans.device) + 0.5)).clamp(-1, 1)
    # The integral of each cell's triangular weight, up to each edge.
    integrals = offsets - offsets * offsets.abs() / 2
    weights = integrals[..., 1:, :] - integrals[..., :-1, :]
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-6)
