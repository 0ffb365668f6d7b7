"""The feature store: what the frozen part of a backbone gave for each image, in immutable memory-mapped shards."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from detector.utils.files import remove_partials, write_file, write_json

LAYOUT_VERSION = 1


class FeatureStore:
    """One folder for everything but the image that changes a feature; in it, entries named by image content."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._keys = self._shards = np.array([], "S32")

    @classmethod
    def at(cls, cache: Path, recipe: Mapping[str, Any]) -> "FeatureStore":
        text = json.dumps({"layout": LAYOUT_VERSION, **recipe}, sort_keys=True)
        return cls(cache / "features" / hashlib.sha256(text.encode()).hexdigest()[:20])

    def label(self, recipe: Mapping[str, Any]) -> None:
        """Say what is in here, and by the file's date when it was last wanted."""
        write_json(self.folder / "about.json", recipe)
        remove_partials(self.folder, older_than_seconds=3600)  # a newer one may be another job's

    def scan(self) -> None:
        """Learn which entries exist. A shard that does not open counts as absent, and is written again."""
        shard_of = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            try:
                with safe_open(path, "pt") as shard:
                    shard_of.update(dict.fromkeys((name.partition("/")[0] for name in shard.keys()), path.stem))  # noqa: SIM118
            except (SafetensorError, FileNotFoundError):
                path.unlink(missing_ok=True)
        keys = sorted(shard_of)
        self._keys, self._shards = np.array(keys, "S32"), np.array([shard_of[key] for key in keys], "S32")

    def holds(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, self._keys)

    def shard_path(self, keys: Iterable[bytes]) -> Path:
        """Named by its entries, so two jobs that compute the same shard write the same file."""
        return self.folder / f"{hashlib.sha256(b''.join(keys)).hexdigest()[:32]}.safetensors"

    def write(self, keys: list[bytes], entries: list[list[Tensor]]) -> None:
        # Channels last: the order in which convolutions want them back.
        tensors = {
            f"{key.decode()}/{index}": tensor.permute(0, 2, 3, 1).contiguous()
            for key, entry in zip(keys, entries, strict=True)
            for index, tensor in enumerate(entry)
        }
        write_file(self.shard_path(keys), safetensors.torch.save(tensors))

    def path_of(self, key: bytes) -> Path:
        return self.folder / f"{os.fsdecode(self._shards[np.searchsorted(self._keys, key)])}.safetensors"

    def read(self, key: bytes) -> list[Tensor]:
        """An entry's tensors, each (V, C, H, W).

        Mapped afresh each time, so the process never holds the whole store.
        """
        with safe_open(self.path_of(key), "pt") as shard:
            names = sorted(name for name in shard.keys() if name.startswith(key.decode()))  # noqa: SIM118
            return [shard.get_tensor(name).permute(0, 3, 1, 2) for name in names]


class ResidentStore:
    """A store whose entries stay on a device once they have been read."""

    def __init__(self, store: FeatureStore, device: torch.device) -> None:
        self._store, self._device = store, device
        self._entries: dict[bytes, list[Tensor]] = {}

    def read(self, key: bytes) -> list[Tensor]:
        if key not in self._entries:
            self._entries[key] = [each.to(self._device) for each in self._store.read(key)]
        return self._entries[key]
