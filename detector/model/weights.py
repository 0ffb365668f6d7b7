"""Finding a backbone's pretrained weights. Quick for the built-in names, because a login node calls it."""

import os
from pathlib import Path

from filelock import FileLock

from detector.config.code import is_code
from detector.config.settings import suggestion
from detector.utils.errors import UserError
from detector.utils.offline import is_offline

TIMM_NAMES = {
    "dinov2-small": "vit_small_patch14_dinov2.lvd142m",
    "dinov2-base": "vit_base_patch14_dinov2.lvd142m",
    "resnet18": "resnet18.tv_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
}
SSDLITE = "ssdlite"
_FILE = "model.safetensors"


def timm_name(backbone: str) -> str:
    if backbone in TIMM_NAMES:
        return TIMM_NAMES[backbone]
    import timm

    # Only registered names: `hf-hub:` and `local-dir:` would let a model file choose what gets fetched.
    if ":" in backbone or not timm.is_model(backbone):
        close = suggestion(backbone, [*TIMM_NAMES, SSDLITE, *timm.list_models()])
        raise UserError(
            f"--backbone {backbone}: not {', '.join(TIMM_NAMES)}, {SSDLITE}, a timm model or FILE.py:function.{close}"
        )
    return backbone


def find_weights(backbone: str, file: str | None) -> Path | None:
    """The weights file, downloaded unless it is cached or HF_HUB_OFFLINE is set. An own backbone needs none."""
    if is_code(backbone) and not file:
        return None
    if file:
        if backbone != SSDLITE and not is_code(backbone):
            timm_name(backbone)
        if not Path(file).is_file():
            raise UserError(f"--weights: {file} is not a file.")
        return Path(file)
    try:
        return _ssdlite_weights() if backbone == SSDLITE else _hub_weights(_repository(backbone))
    except UserError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        cause = "this machine is offline" if is_offline() else str(error).strip().partition("\n")[0]
        raise UserError(
            f"The weights of {backbone} are not cached and cannot be downloaded: {cause}. "
            "Run this once on a machine with internet access that shares the cache, or pass --weights FILE."
        ) from None


def _repository(backbone: str) -> str:
    if backbone in TIMM_NAMES:
        return f"timm/{TIMM_NAMES[backbone]}"
    import timm

    config = timm.get_pretrained_cfg(timm_name(backbone))
    if not (config and config.hf_hub_id):
        raise UserError(f"--backbone {backbone}: timm publishes no weights for it. Pass --weights FILE.")
    return config.hf_hub_id


def _hub_weights(repository: str) -> Path:
    import huggingface_hub

    # Looking first means that a cached model never waits on the network. The hub's client locks its downloads.
    cached = huggingface_hub.try_to_load_from_cache(repository, _FILE)
    return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repository, _FILE))


def _ssdlite_weights() -> Path:
    import torch.hub
    from torchvision.models.detection import SSDLite320_MobileNet_V3_Large_Weights as Weights

    path = Path(torch.hub.get_dir(), "checkpoints", os.path.basename(Weights.COCO_V1.url))
    if not path.exists():
        if is_offline():
            raise FileNotFoundError(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            Weights.COCO_V1.get_state_dict(check_hash=True)
    return path
