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
    groups = []
    for part, module, peak in (
        ("head", model.task, settings.lr),
        ("backbone", model.backbone, settings.lr * settings.backbone_lr_scale),
    ):
        for decays in (True, False):  # biases and norms do not
            if members := [each for each in module.parameters() if each.requires_grad and (each.ndim > 1) == decays]:
                groups.append(
                    {"params": members, "part": part, "peak": peak, "weight_decay": settings.weight_decay * decays}
                )
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-6, fused=device.type != "mps")


def set_learning_rates(optimizer: torch.optim.Optimizer, step: int, total_steps: int) -> None:
    factors = lr_factors(step, total_steps)
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * factors[group["part"]]


def learning_rates(optimizer: torch.optim.Optimizer) -> dict[str, float]:
    return {group["part"]: group["lr"] for group in optimizer.param_groups}
