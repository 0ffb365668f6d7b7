"""The settings that every task has. The docstrings are the command line's help, so nothing heavy is imported."""

import dataclasses
import difflib
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from detector.config.code import WithCode
from detector.config.fields import hidden_table, setting
from detector.config.source import Source

Auto = Literal["auto"]
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(WithCode):
    """What a run learns. None of this may change when it resumes. A task's own settings are a subclass."""

    task: str = setting("region", architecture=True, code=True)
    """region, grid, localize, multilabel, or your own FILE.py:Class."""
    backbone: str = setting("dinov2-small", architecture=True, code=True)
    """dinov2-small, dinov2-base, resnet18, resnet50, mobilenetv3, ssdlite, any timm name, or FILE.py:function."""
    weights: str | None = setting(None, path_unless=())
    """A file of backbone weights, instead of the published ones."""
    init: str | None = setting(None, path_unless=())
    """Start from this run's model, on the same or new classes."""
    unfreeze: int | Literal["auto", "none", "all"] = setting("auto", limits=(0, 1000))
    """How many of the backbone's last stages (blocks in a transformer) train. `auto` is all on GPUs, none on CPUs."""
    hidden_layers: int = setting(1, limits=(0, 32), architecture=True, head_only=True)
    """Hidden layers in each branch of the head."""
    lr: float = setting(2e-3, limits=(1e-12, 1e12), head_only=True)
    """The head's peak learning rate."""
    backbone_lr_scale: float = setting(0.05, limits=(0, 1e3), head_only=True)
    """The last unfrozen stage's learning rate, as a share of the head's."""
    layer_decay: float | Auto = setting("auto", limits=(0, 1), head_only=True)
    """Each earlier stage's learning rate, as a share of the next one's. `auto` is 0.8."""
    ema_decay: float | Auto = setting("auto", limits=(0, 0.999999), head_only=True)
    """Decay of the weights' moving average, which is what is scored and saved; 0 is off. `auto` is on to fine-tune."""
    weight_decay: float = setting(0.05, limits=(0, 1e3), head_only=True)
    """AdamW's weight decay."""
    epochs: int | Auto = setting("auto", limits=(1, 1_000_000), head_only=True)
    """`auto` gives small data sets more epochs, and fine-tuning three times as many."""
    select_by: str = setting("auto", sweepable=False)
    """The validation metric that chooses the epoch and ranks a sweep's trials. `auto` is coco_ap for a detector."""
    select_margin: float | Auto = setting("auto", limits=(0, 1), sweepable=False)
    """The last epoch within this of the best score is chosen. `auto` is wider the fewer validation images there are."""
    batch_size: int | Auto = setting("auto", limits=(1, 1_000_000), head_only=True)
    """Images a step, over all ranks together."""
    seed: int = setting(0, limits=(0, 2**63 - 1), head_only=True)
    """Fixes the first weights, the order of samples and every augmentation."""
    image_size: int | Auto = setting("auto", limits=(32, 4096))
    """Images are resized to about N x N pixels of area. `auto` chooses from the box sizes."""
    center_crop: bool = setting(False, architecture=True)
    """Resize and crop to a square as the backbone's classifier does, instead of keeping the whole image."""
    pixel_range: Literal["auto", "each"] = setting("auto", sweepable=False)
    """Images of more than 8 bits share a range measured on the training images, or `each` is stretched by itself."""
    flip: bool = True
    """Mirror half the training images. Turn it off where left and right tell classes apart."""
    vertical_flip: bool = False
    """Also turn training images upside down, as suits aerial and microscope images. Doubles the store."""
    quarter_turns: bool = False
    """Also rotate training images by multiples of 90 degrees. Up to four times the store."""
    scale_jitter: float | Auto = setting("auto", limits=(0, 2))
    """Random zoom, up to a factor of e to this power, and shift. `auto` is 0.35 where nothing is frozen, else 0."""
    color_jitter: float | Auto = setting("auto", limits=(0, 1))
    """Random brightness and contrast, as a share. `auto` is 0.25 where nothing is frozen, else 0."""
    mosaic: float = setting(0.0, limits=(0, 1))
    """The share of samples that are stitched from four images, until the last fifth of the epochs."""
    augment: str | None = setting(None, code=True)
    """Your own augmentation, as FILE.py:function. The backbone then runs in every epoch."""
    # Trials that differed in these three would be scored on different images.
    classes: tuple[str, ...] = setting((), sweepable=False)
    """Learn only these classes."""
    train_split: str = setting("train", sweepable=False)
    """The split to learn from."""
    val_split: str = setting("val", sweepable=False)
    """The split that chooses the epoch."""
    feature_maps: int | Auto = setting("auto", limits=(1, 6), architecture=True)
    """How many of the backbone's last feature maps the head reads."""
    max_detections: int | Auto = setting("auto", limits=(1, 5000), head_only=True)
    """The most boxes an image gets. `auto` is 100, or more for crowded data."""
    debug: bool = setting(False, sweepable=False)
    """A run of a few seconds: a few small images, one process, no workers."""
    # By name, so that a run can be read without importing its task. `config.tasks.task_settings` gives them typed.
    task_values: dict[str, Any] = hidden_table()


@dataclass(frozen=True, kw_only=True)
class Trust:
    trust_code: bool = setting(False, stored=False)
    """Run the code that came with somebody else's run or model."""


@dataclass(frozen=True, kw_only=True)
class Compute(Trust):
    """Where and how a model runs."""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes a GPU where there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is mixed precision on a GPU, and a bf16 backbone on a CPU that has bf16."""
    procs: int = setting(1, limits=(1, 256))
    """DDP ranks on this machine."""
    workers: int | Auto = setting("auto", limits=(0, 256))
    """Loader processes a rank."""
    threads: int | Auto = setting("auto", limits=(1, 4096))
    """Compute threads a rank. `auto` shares out the CPUs that the job was given."""
    cache: str | None = setting(None, path_unless=("none",))
    """Folder of the feature store, or `none` to stream pixels."""
    deterministic: bool = False
    """Use only CUDA kernels that repeat bit for bit."""


@dataclass(frozen=True, kw_only=True)
class Settings(Compute, TrainConfig, Source):
    """Train a model. All but what it learns may change when a run resumes."""

    accumulate: int = setting(1, limits=(1, 4096))
    """Split each rank's share of a batch into this many microbatches, to save memory."""
    checkpoint_seconds: float = setting(300.0, limits=(0, math.inf))
    """Time between checkpoints inside an epoch."""
    out: str | None = setting(None, stored=False)
    """The run folder; by default a new one under runs/."""


def part(kind: type[T], settings: Any) -> T:
    """The fields of `settings` that make up a `kind`."""
    return kind(**{field.name: getattr(settings, field.name) for field in dataclasses.fields(kind)})  # type: ignore[arg-type]


def suggestion(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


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
