"""Each task's own settings. Those of the built-in tasks are here, so that the command line starts without torch."""

import dataclasses
import pkgutil
from dataclasses import dataclass
from typing import Any, Literal

from detector.config.code import is_code
from detector.config.fields import fields_of, setting
from detector.config.settings import Auto, Settings, TrainConfig, part, suggestion
from detector.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class PoolingSettings(TrainConfig):
    pooling: Literal["auto", "average", "none"] = setting("auto", architecture=True)
    """Average the features of a crop or a whole image, or keep every position."""


@dataclass(frozen=True, kw_only=True)
class BoxSettings(TrainConfig):
    head: Literal["auto", "refined", "classic"] = setting("auto", architecture=True)
    """`refined` gives tighter boxes; `classic` is the textbook head. `auto` is refined unless regions are given."""
    box_weight: float = setting(1.0, limits=(0, 1e6), head_only=True)
    """Weight of the box loss; 0 trains the classifier alone."""
    grid_stride: int | Auto = setting("auto", limits=(4, 320), architecture=True, head_only=True)
    """About how many pixels a cell of the grid spans. `auto` is 16, or 8 for tiny objects."""


@dataclass(frozen=True, kw_only=True)
class GridSettings(BoxSettings):
    cells: Literal["auto", "aligned", "nearby", "center"] = setting("auto", head_only=True)
    """grid and region: which cells hold an object. `auto` is aligned for the refined head, else nearby."""
    pretrained_head: bool = setting(True, head_only=True)
    """grid and region: start from boxes learned on VOC 2007, where that head fits and has seen no image to score."""
    conflict: Literal["smallest", "largest", "nearest"] = setting("smallest", head_only=True)
    """grid and region: which object gets a cell that several share."""
    grid_box_loss: Literal["giou", "fractions", "pixels"] = setting("giou", head_only=True)
    """grid and region: GIoU, or L1 on corners as fractions of the image or in pixels."""


@dataclass(frozen=True, kw_only=True)
class RegionSettings(GridSettings, PoolingSettings):
    features: Literal["roi", "crop"] = setting("roi", architecture=True)
    """region: pool a region from the image's feature map, or send its crop through the backbone."""
    proposals: str = setting("learned", architecture=True, path_unless=("learned", "given", "selective-search"))
    """region: learned, given (with the data), selective-search, or a JSON file of boxes per image."""
    max_regions: int = setting(300, limits=(1, 2000))
    """region: how many of selective search's regions an image keeps."""
    box_hidden_layers: int | None = setting(None, limits=(0, 32), architecture=True, head_only=True)
    """region: hidden layers in the box branch, where they differ from --hidden-layers."""
    one_class_per_region: bool = setting(False, head_only=True)
    """region: keep only each region's top class."""


@dataclass(frozen=True, kw_only=True)
class LocalizeSettings(BoxSettings, PoolingSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class MultilabelSettings(PoolingSettings):
    loss: Literal["bce", "gumbel"] = setting("bce", architecture=True, head_only=True)
    """multilabel: binary cross-entropy or Gumbel top-k."""
    top_k: int = setting(2, limits=(1, 1000), head_only=True)
    """multilabel: the k of the Gumbel loss, precision@k and recall@k."""
    temperature: float = setting(1.0, limits=(1e-3, 1e3), head_only=True)
    """multilabel: temperature of the Gumbel loss."""
    drop_unlabelled: bool = False
    """multilabel: leave out images with no label."""


TASKS: dict[str, tuple[str, type[TrainConfig]]] = {
    "region": ("detector.tasks.region:RegionTask", RegionSettings),
    "grid": ("detector.tasks.grid:GridTask", GridSettings),
    "localize": ("detector.tasks.localize:LocalizeTask", LocalizeSettings),
    "multilabel": ("detector.tasks.multilabel:MultilabelTask", MultilabelSettings),
}


@dataclass(frozen=True, kw_only=True)
class BuiltInSettings(RegionSettings, LocalizeSettings, MultilabelSettings):
    """A built-in task takes the flags of all four, so that one recipe or sweep can serve several."""


def task_class(config: TrainConfig) -> Any:
    """Importing it brings in torch."""
    if is_code(config.task):
        return config.own_code(config.task).load()
    is_cascade = config.task == "region" and task_settings(config).head == "refined"
    return pkgutil.resolve_name("detector.tasks.cascade:CascadeTask" if is_cascade else _built_in(config)[0])


def _built_in(config: TrainConfig) -> tuple[str, type[TrainConfig]]:
    if config.task not in TASKS:
        raise UserError(
            f"--task is {config.task!r}; choose one of {', '.join(TASKS)}, or name your own as FILE.py:Class."
            + suggestion(config.task, TASKS)
        )
    return TASKS[config.task]


def settings_class(config: TrainConfig) -> type[TrainConfig]:
    """What the task declares."""
    if not is_code(config.task):
        return _built_in(config)[1]
    kind = getattr(task_class(config), "Settings", None)
    if not (isinstance(kind, type) and issubclass(kind, TrainConfig)):
        raise UserError(
            f"--task {config.task} must be a subclass of detector.Task, and its Settings one of detector.TrainConfig."
        )
    if "__dataclass_fields__" not in vars(kind) or any(
        field.default is dataclasses.MISSING for field in fields_of(kind).values()
    ):
        raise UserError(
            f"--task {config.task}: its Settings needs @dataclass(frozen=True, kw_only=True), and a default for each."
        )
    refuse_taken_names(config, kind, Settings)
    return kind


def refuse_taken_names(config: TrainConfig, kind: type[TrainConfig], flags: type) -> None:
    if taken := sorted(own_fields(kind).keys() & fields_of(flags).keys()):
        raise UserError(f"--task {config.task}: its setting {taken[0]!r} is already one of detector's. Rename it.")


def offered_class(config: TrainConfig) -> type[TrainConfig]:
    """What the task accepts as flags, recipe keys and sweep axes."""
    kind = settings_class(config)
    return kind if is_code(config.task) else BuiltInSettings


def own_fields(kind: type[TrainConfig]) -> dict[str, dataclasses.Field]:
    """What a task's settings class adds to those of every task."""
    common = fields_of(TrainConfig)
    return {name: field for name, field in fields_of(kind).items() if name not in common}


def task_settings(config: TrainConfig, kind: type[TrainConfig] | None = None) -> Any:
    """`config` as an instance of the task's settings class, or of `kind`."""
    kind = kind or settings_class(config)
    values = {name: value for name, value in config.task_values.items() if name in own_fields(kind)}
    # TOML and JSON give a tuple back as a list.
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    return kind(**vars(part(TrainConfig, config)), **values)
