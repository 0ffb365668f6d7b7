"""Every setting of a run. The docstrings are the command line's help, so this module imports nothing heavy."""

import dataclasses
import difflib
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from detector.config.source import Source
from detector.config.tasks import TASKS
from detector.utils.errors import UserError

Auto = Literal["auto"]
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """What a run learns. None of this may change when it resumes."""

    task: str = "region"
    """region, grid, localize or multilabel."""
    backbone: str = "dinov2-small"
    """dinov2-small, dinov2-base, resnet18, resnet50, mobilenetv3, ssdlite or any timm name."""
    weights: str | None = None
    """A file of backbone weights, instead of the published ones."""
    init: str | None = None
    """Start from this run's model, on the same or new classes."""
    unfreeze: int | Literal["none", "all"] = "none"
    """How many of the backbone's last stages (blocks in a transformer) train."""
    hidden_layers: int = 1
    """Hidden layers in each branch of the head."""
    lr: float = 2e-3
    """The head's peak learning rate."""
    backbone_lr_scale: float = 0.05
    """The unfrozen stages' learning rate, as a share of the head's."""
    weight_decay: float = 0.05
    """AdamW's weight decay."""
    epochs: int | Auto = "auto"
    """`auto` gives small data sets more passes."""
    batch_size: int | Auto = "auto"
    """Images a step, over all ranks together."""
    seed: int = 0
    """Fixes the first weights, the order of samples and every augmentation."""
    image_size: int | Auto = "auto"
    """Images are resized to about N x N pixels of area. `auto` chooses from the box sizes."""
    center_crop: bool = False
    """Resize and crop to a square as the backbone's classifier does, instead of keeping the whole image."""
    flip: bool = True
    """Mirror half the training images. Turn it off where left and right tell classes apart."""
    classes: tuple[str, ...] = ()
    """Learn only these classes."""
    train_split: str = "train"
    """The split to learn from."""
    val_split: str = "val"
    """The split that chooses the best epoch."""
    feature_maps: int | Auto = "auto"
    """How many of the backbone's last feature maps the head reads."""
    pooling: Literal["auto", "average", "none"] = "auto"
    """Average the features of a crop or a whole image, or keep every position."""
    box_weight: float = 1.0
    """Weight of the box loss; 0 trains the classifier alone."""
    max_detections: int | Auto = "auto"
    """The most boxes an image gets. `auto` is 100, or more for crowded data."""
    grid_stride: int | Auto = "auto"
    """grid and region: about how many pixels a cell spans. `auto` is 16, or 8 for tiny objects."""
    cells: Literal["nearby", "center"] = "nearby"
    """grid and region: which cells hold an object."""
    conflict: Literal["smallest", "largest", "nearest"] = "smallest"
    """grid and region: which object gets a cell that several share."""
    grid_box_loss: Literal["giou", "fractions", "pixels"] = "giou"
    """grid and region: GIoU, or L1 on corners as fractions of the image or in pixels."""
    features: Literal["roi", "crop"] = "roi"
    """region: pool a region from the image's feature map, or send its crop through the backbone."""
    proposals: str = "learned"
    """region: learned, given (with the data), selective-search, or a JSON file of boxes per image."""
    max_regions: int = 300
    """region: how many of selective search's regions an image keeps."""
    box_hidden_layers: int | None = None
    """region: hidden layers in the box branch, where they differ from --hidden-layers."""
    one_class_per_region: bool = False
    """region: keep only each region's top class."""
    loss: Literal["bce", "gumbel"] = "bce"
    """multilabel: binary cross-entropy or Gumbel top-k."""
    top_k: int = 2
    """multilabel: the k of the Gumbel loss, precision@k and recall@k."""
    temperature: float = 1.0
    """multilabel: temperature of the Gumbel loss."""
    drop_unlabelled: bool = False
    """multilabel: leave out images with no label."""
    debug: bool = False
    """A run of a few seconds: a few small images, one process, no workers."""


@dataclass(frozen=True, kw_only=True)
class Compute:
    """Where and how a model runs."""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes a GPU where there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is mixed precision on a GPU, and a bf16 backbone on a CPU that has bf16."""
    procs: int = 1
    """DDP ranks on this machine."""
    workers: int | Auto = "auto"
    """Loader processes a rank."""
    threads: int | Auto = "auto"
    """Compute threads a rank. `auto` shares out the CPUs that the job was given."""
    cache: str | None = None
    """Folder of the feature store, or `none` to stream pixels."""
    deterministic: bool = False
    """Use only CUDA kernels that repeat bit for bit."""


@dataclass(frozen=True, kw_only=True)
class Settings(Compute, TrainConfig, Source):
    """Train a model. All but what it learns may change when a run resumes."""

    accumulate: int = 1
    """Split each rank's share of a batch into this many passes, to save memory."""
    checkpoint_seconds: float = 300.0
    """Time between checkpoints inside an epoch."""
    out: str | None = None
    """The run folder; by default a new one under runs/."""


# Inclusive, and wide enough for any real use.
RANGES = {
    "unfreeze": (0, 1000),
    "hidden_layers": (0, 32),
    "box_hidden_layers": (0, 32),
    "lr": (1e-12, 1e12),
    "backbone_lr_scale": (0, 1e3),
    "weight_decay": (0, 1e3),
    "epochs": (1, 1_000_000),
    "batch_size": (1, 1_000_000),
    "seed": (0, 2**63 - 1),
    "image_size": (32, 4096),
    "feature_maps": (1, 6),
    "box_weight": (0, 1e6),
    "max_detections": (1, 5000),
    "max_regions": (1, 2000),
    "grid_stride": (4, 320),
    "top_k": (1, 1000),
    "temperature": (1e-3, 1e3),
    "procs": (1, 256),
    "workers": (0, 256),
    "threads": (1, 4096),
    "accumulate": (1, 4096),
    "checkpoint_seconds": (0, math.inf),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def part(kind: type[T], settings: Any) -> T:
    """The fields of `settings` that make up a `kind`."""
    return kind(**{name: getattr(settings, name) for name in field_names(kind)})


def suggestion(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def check(settings: Any) -> None:
    """Refuse values that have the right type and still cannot work."""
    for name, (low, high) in RANGES.items():
        value = getattr(settings, name, None)
        if isinstance(value, int | float) and not low <= value <= high:
            raise UserError(f"{flag(name)} is {value}; it must be from {low:g} to {high:g}.")
    if isinstance(settings, TrainConfig) and settings.task not in TASKS:
        raise UserError(f"--task is {settings.task!r}; choose one of {', '.join(TASKS)}.")


def updated(settings: T, values: Mapping[str, Any], origin: str) -> T:
    """`settings` with `values` laid over it, each checked. `origin` names the values' source in a message."""
    types = {field.name: field.type for field in dataclasses.fields(settings)}  # type: ignore[arg-type]
    changes = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in types:
            raise UserError(f"{origin}: there is no setting {key!r}.{suggestion(name, types)}")
        if name in changes:
            raise UserError(f"{origin}: {name} is set twice.")
        try:
            changes[name] = _converted(value, types[name])
        except msgspec.ValidationError as error:
            raise UserError(f"{origin}: {key} = {value!r} is not valid: {error}.") from None
    result = dataclasses.replace(settings, **changes)  # type: ignore[type-var]
    try:
        check(result)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    return result


def _converted(value: Any, kind: Any) -> Any:
    value = os.fspath(value) if isinstance(value, Path) else value
    if kind == tuple[str, ...] and isinstance(value, str):
        return (value,)
    return msgspec.convert(value, kind)


def number(value: int | str) -> int:
    """A setting whose `auto` has been resolved."""
    assert isinstance(value, int), "settings are resolved before use"
    return value


def cache_folder(cache: str | None, scratch: str | None = None) -> Path:
    """Where stored features, image digests and generated or downloaded data live."""
    named = cache if cache and cache != "none" else os.environ.get("DETECTOR_CACHE")
    if named and named != "none":
        return Path(named).expanduser().absolute()
    if root := scratch or os.environ.get("SCRATCH"):
        return Path(root).expanduser().absolute() / "detector-cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "detector"
