"""Whether a run starts from the pretrained head. Deciding needs no torch."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import safe_open

from detector.config.settings import Settings
from detector.config.values import all_values, with_values
from detector.data.similarity import among, perceptual_hashes
from detector.training.auto import begun_settings

HEAD_FILE = Path(__file__).with_name("voc2007-head.safetensors")
# For each setting, the values under which a model has that head's layers on that head's features.
_FITTING = {
    "task": ("region", "grid"),
    "head": ("refined",),
    "backbone": ("dinov2-small",),
    "feature_maps": ("auto", 4),
    "grid_stride": range(12, 321),
    "weights": (None,),
    "init": (None,),
}
_MOST_CHECKED = 20_000  # images. Data with more to score needs no head start, and checking it would take minutes


def with_pretrained_head(settings: Settings, scored_paths: Sequence[str]) -> tuple[Settings, list[str]]:
    """With --pretrained-head decided, and what there is to say about that."""
    if not settings.task_values.get("pretrained_head"):
        return settings, []
    if before := begun_settings(settings):
        return with_values(settings, {"pretrained_head": before.task_values.get("pretrained_head", False)}), []
    values, scratch = all_values(settings), with_values(settings, {"pretrained_head": False})
    if any(values.get(name) not in fitting for name, fitting in _FITTING.items()) or len(scored_paths) > _MOST_CHECKED:
        return scratch, []
    with safe_open(HEAD_FILE, "np") as file:
        seen = among(perceptual_hashes(scored_paths), file.get_tensor("images.hashes")).sum()
    if seen:
        return scratch, [f"The head starts from scratch: the pretrained one has seen {seen} of the images to score."]
    return settings, ["The head starts from boxes learned on VOC 2007."]
