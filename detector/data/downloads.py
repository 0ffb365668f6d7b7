"""Pascal VOC by name: downloaded once, checksummed, and unpacked into the cache."""

import os
import shutil
import tarfile
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock

from detector.utils.errors import UserError
from detector.utils.offline import is_offline
from detector.utils.progress import say

# Keys of torchvision's table of addresses and checksums.
ARCHIVES = {"voc2007": ("2007", "2007-test"), "voc2012": ("2012",)}


def voc_folder(name: str, cache: Path) -> Path:
    folder = cache / "data" / name
    if folder.exists():
        return folder
    from torchvision.datasets.voc import DATASET_YEAR_DICT

    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = folder.with_name(f".{name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            for entry in (DATASET_YEAR_DICT[key] for key in ARCHIVES[name]):
                with tarfile.open(_archive(entry["url"], entry["md5"], folder.parent)) as archive:
                    archive.extractall(partial, filter="data")
            (partial / entry["base_dir"]).rename(folder)
            shutil.rmtree(partial)
    return folder


def _archive(url: str, md5: str, downloads: Path) -> Path:
    from torchvision.datasets.utils import check_integrity, download_url

    name, mirror = os.path.basename(url), os.environ.get("DETECTOR_VOC_MIRROR", "")
    is_local = bool(mirror) and "://" not in mirror
    path = Path(mirror, name).expanduser() if is_local else downloads / name
    if check_integrity(str(path), md5):
        return path
    url = f"{mirror.rstrip('/')}/{name}" if mirror else url
    try:
        if is_local:
            raise OSError("its checksum is wrong" if path.exists() else "there is no such file")
        if is_offline():
            raise OSError("this machine is offline")
        say(f"Downloading {url}")
        download_url(url, downloads, name, md5)
    except (OSError, RuntimeError, HTTPException) as error:
        cause = "its checksum is wrong" if "corrupted" in str(error) else error
        raise UserError(
            f"Cannot get {url}: {cause}. The VOC site is often down. Set DETECTOR_VOC_MIRROR to a mirror's address or "
            f"to a folder that holds {name} (MD5 {md5}), or put that file in {downloads}."
        ) from None
    return path
