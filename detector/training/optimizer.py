"""AdamW and its learning rate schedule."""

import math

import torch

from detector.config.settings import TrainConfig
from detector.tasks.model import Model

_WARM_UP = 0.05  # of all steps


def lr_factors(step: int, total_steps: int) -> dict[str, float]:
    """The share of its peak learning rate that each part learns at: a warm-up, then a cosine to zero.

    The backbone's warm-up follows the head's, so that a random head's gradients never reach pretrained weights.
    """
    warm_up = max(1, round(_WARM_UP * total_steps))
    decay = (1 + math.cos(math.pi * step / total_steps)) / 2
    return {"head": min(1, (step + 1) / warm_up) * decay, "backbone": max(0, min(1, (step + 1) / warm_up - 1)) * decay}


def make_optimizer(model: Model, settings: TrainConfig, device: torch.device) -> torch.optim.AdamW:
    peaks: dict[tuple[str, float], list[torch.nn.Parameter]] = {("head", settings.lr): list(model.task.parameters())}
    for index, stage in enumerate(model.backbone.stages):
        peak = settings.lr * settings.backbone_lr_scale * float(settings.layer_decay) ** (model.depth - 1 - index)
        peaks.setdefault(("backbone", peak), []).extend(stage.parameters())
    groups = [
        {"params": members, "part": part, "peak": peak, "weight_decay": settings.weight_decay * decays}
        for (part, peak), parameters in peaks.items()
        for decays in (True, False)  # biases and norms do not
        if (members := [each for each in dict.fromkeys(parameters) if each.requires_grad and (each.ndim > 1) == decays])
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-6, fused=device.type != "mps")


def set_learning_rates(optimizer: torch.optim.Optimizer, step: int, total_steps: int) -> None:
    factors = lr_factors(step, total_steps)
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * factors[group["part"]]


def learning_rates(optimizer: torch.optim.Optimizer) -> dict[str, float]:
    """The head's, and the backbone's last stage's."""
    return {group["part"]: group["lr"] for group in optimizer.param_groups}
