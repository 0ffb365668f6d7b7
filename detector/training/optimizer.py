"""A model with its optimiser and schedule: everything that one training step changes."""

import math
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from detector.config.settings import TrainConfig
from detector.data.loading.dataset import Batch
from detector.inference.scoring import MetricSums
from detector.runtime.runtime import Runtime
from detector.tasks.base import LossNormalizers
from detector.tasks.model import Model

_WARM_UP = 0.05  # of all steps
_MOST_GRADIENT_NORM = 5.0


def rate_factors(step: int, total_steps: int) -> dict[str, float]:
    """The share of its peak rate that each part learns at: a warm-up, then a cosine to zero.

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


class Learner:
    def __init__(self, model: Model, total_steps: int, runtime: Runtime) -> None:
        self.model, self.total_steps, self.hardware, self.ranks = (
            model,
            total_steps,
            runtime.hardware,
            runtime.comm.size,
        )
        self.optimizer = make_optimizer(model, model.config.settings, runtime.device)
        self.parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=self.hardware.head_dtype == torch.float16)
        self.module: nn.Module = model
        if self.ranks > 1:
            has_idle = model.cut < model.depth and model.backbone.may_have_idle_parameters
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its new name is not in torch 2.6
                self.module = DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=has_idle)

    def backward(self, batches: list[Batch], normalizers: LossNormalizers, weight: float = 1.0) -> MetricSums:
        """Sum the gradients of these passes over all ranks. Returns this rank's losses and counts."""
        self.module.train()
        self.optimizer.zero_grad()
        tally: MetricSums = {}
        for batch in batches:
            is_quiet = isinstance(self.module, DistributedDataParallel) and batch is not batches[-1]
            with self.module.no_sync() if is_quiet else nullcontext():  # type: ignore[operator]
                output = self.module(batch, self.hardware.backbone_dtype, self.hardware.head_dtype)
                losses, counts = self.model.task.losses(output, batch, normalizers)
                # DDP averages over the ranks, and the terms are already shares of the whole step.
                self.scaler.scale(torch.stack(list(losses.values())).sum() * (weight * self.ranks)).backward()
            add_to(tally, {f"loss/{name}": value.detach() for name, value in losses.items()} | counts)
        return tally if weight else {}

    def update(self, step: int) -> None:
        factors = rate_factors(step, self.total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * factors[group["part"]]
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.parameters, _MOST_GRADIENT_NORM, foreach=self.hardware.device.type != "mps")
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def rates(self) -> dict[str, float]:
        return {group["part"]: group["lr"] for group in self.optimizer.param_groups}

    def is_finite(self) -> bool:
        return _all_finite(self.parameters)

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.model.trained_state(),
            "moments": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["weights"], strict=False)
        # The groups are this machine's own: whether the update is fused is no part of what was learned.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["moments"]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def add_to(tally: MetricSums, more: MetricSums) -> None:
    for name, value in more.items():
        tally[name] = tally[name] + value if name in tally else value


def _all_finite(tensors: Iterable[Tensor]) -> bool:
    return bool(torch.stack([each.detach().isfinite().all() for each in tensors]).all())
