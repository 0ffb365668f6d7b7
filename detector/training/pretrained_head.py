"""A head that has learned boxes and no classes: taking it from a model, and starting another model from it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from detector.data.similarity import perceptual_hashes
from detector.tasks.cascade import CascadeTask, Stage
from detector.tasks.grid import GridTask
from detector.tasks.model import Model
from detector.utils.files import write_file


def _class_rows(model: Model) -> dict[str, slice]:
    """The tensors that have a row for each class, and which rows those are."""
    task, classes, layers = model.task, len(model.classes), dict[nn.Module, slice]()
    grid = task.proposer if isinstance(task, CascadeTask) else task
    assert isinstance(grid, GridTask)
    layers[grid.head[-1]] = layers[grid.direct] = slice(0, classes)
    if isinstance(task, CascadeTask):
        layers |= {each.classifier[-1]: slice(1, None) for each in task.stages if isinstance(each, Stage)}
    return {
        f"{name}.{kind}": layers[layer]
        for name, layer in model.named_modules()
        if layer in layers
        for kind in ("weight", "bias")
    }


def _with_rows(tensor: Tensor, rows: slice, new: Tensor) -> Tensor:
    start, stop, _ = rows.indices(len(tensor))
    return torch.cat([tensor[:start], new, tensor[stop:]])


def write_head(model: Model, image_paths: Sequence[str], path: Path) -> None:
    """The classes' rows become their mean, which says only how much a thing looks like an object."""
    tensors = model.trained_state()
    for name, rows in _class_rows(model).items():
        tensors[name] = _with_rows(tensors[name], rows, tensors[name][rows].mean(0, keepdim=True))
    tensors = {name: each.half().contiguous() for name, each in tensors.items()}
    fingerprints = [list(bytes.fromhex(each)) for each in (*model.config.train_images, *model.config.val_images)]
    tensors["images.fingerprints"] = torch.tensor(fingerprints, dtype=torch.uint8)
    tensors["images.hashes"] = torch.from_numpy(perceptual_hashes(image_paths))
    write_file(path, safetensors.torch.save(tensors))


def start_from_head(model: Model, path: Path) -> None:
    """Layers that it lacks, as with more --hidden-layers, keep their first weights."""
    tensors, own, class_rows = safetensors.torch.load(path.read_bytes()), model.trained_state(), _class_rows(model)
    seen = [bytes(row).hex() for row in np.asarray(tensors.pop("images.fingerprints"))]
    if isinstance(model.task, GridTask):
        tensors = {name.replace("task.proposer.", "task."): each for name, each in tensors.items()}
    for name in tensors.keys() & class_rows.keys():
        row = slice(class_rows[name].start, class_rows[name].start + 1)
        tensors[name] = _with_rows(tensors[name], row, tensors[name][row].repeat_interleave(len(model.classes), 0))
    fitting = {name: each for name, each in tensors.items() if name in own and each.shape == own[name].shape}
    model.load_state_dict(fitting, strict=False)
    model.config = dataclasses.replace(model.config, train_images=tuple(seen))
