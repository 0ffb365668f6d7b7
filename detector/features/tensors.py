"""Features and targets as plain tensors, for use outside the toolkit."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from detector.data.records import NOTHING, Records
from detector.features.fill import make_datasets
from detector.features.frozen import FrozenBackbone
from detector.runtime.runtime import Runtime
from detector.tasks.model import Model
from detector.utils.errors import UserError


def split_tensors(model: Model, records: Records, runtime: Runtime) -> dict[str, Any]:
    """`features`, `labels` and `boxes` with a row for each image, or for each region where the task crops them."""
    if model.cut < model.depth:
        raise UserError("Features come from a frozen backbone. Leave out --unfreeze.")
    if model.resize_policy.fit == "whole" and not model.pooled:  # maps must have one shape to make one tensor
        model.resize_policy = dataclasses.replace(model.resize_policy, fit="square")
    frozen = FrozenBackbone(model.to(runtime.device), runtime.hardware.backbone_dtype, runtime.device)
    (dataset,) = make_datasets([records], frozen, runtime)
    rows: list[dict[str, Tensor]] = []
    for index in range(len(dataset)):
        batch = frozen.encode(dataset.batch(np.array([index])))
        features = batch.inputs[-1].flatten(1) if model.pooled else batch.inputs[-1]
        row = {"features": features, "image": torch.full((len(features),), index), **model.task.targets(batch)}
        rows.append(
            {
                name: each.to("cpu", torch.float32 if each.is_floating_point() else each.dtype)
                for name, each in row.items()
            }
        )
    tensors = {name: _joined([row[name] for row in rows], NOTHING if name == "labels" else 0) for name in rows[0]}
    return tensors | {"classes": list(model.classes), "paths": dataset.records.paths.tolist()}


def _joined(parts: list[Tensor], fill: int) -> Tensor:
    """Images have different numbers of objects, and then the shorter rows are filled."""
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts).contiguous()
    return pad_sequence([part[0] for part in parts], batch_first=True, padding_value=fill)
