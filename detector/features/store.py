"""The feature store: what the frozen part of a backbone gave for each image, in immutable memory-mapped shards."""

import copy
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from detector.data.loading.batch import Batch
from detector.data.loading.dataset import Augmentation, DetectionDataset
from detector.features.cache import SHARD_SUFFIX, shard_files
from detector.utils.files import as_text, describe, write_file
from detector.utils.progress import say

_SHARD_ERRORS = (SafetensorError, OSError, MemoryError, RuntimeError)  # the last is torch's, when it cannot map a file


class MissingFeatures(Exception):
    """An entry cannot be read, as when its store has been deleted."""


@contextmanager
def _open_shard(path: Path) -> Iterator[Any]:
    with ExitStack() as stack:
        name = str(path)
        if as_text(name) != name:  # safetensors takes only UTF-8 paths
            name = f"/dev/fd/{stack.enter_context(path.open('rb')).fileno()}"
        yield stack.enter_context(safe_open(name, "pt"))


class FeatureStore:
    """One folder for everything but the image that changes a feature; in it, entries named by image content."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unreadable: dict[Path, str] = {}  # the shards that the last scan left alone, and why they did not open
        self._keys = self._shards = np.array([], "S32")

    def scan(self) -> None:
        """Learn which entries exist. A shard that does not open counts as absent."""
        shard_of, self.unreadable = {}, {}
        for path in shard_files(self.folder):
            try:
                with _open_shard(path) as shard:
                    shard_of.update(dict.fromkeys((name.partition("/")[0] for name in shard.keys()), path.stem))  # noqa: SIM118
            except _SHARD_ERRORS as error:
                self._set_aside(path, error)
        keys = sorted(shard_of)
        self._keys, self._shards = np.array(keys, "S32"), np.array([shard_of[key] for key in keys], "S32")

    def _set_aside(self, path: Path, error: Exception) -> None:
        """Delete a shard that did not open only if its bytes prove it damaged: `safe_open` hides the true cause."""
        try:
            safetensors.deserialize(path.read_bytes())
        except SafetensorError:
            error = ValueError("it is damaged")
            with suppress(OSError):
                path.unlink()
        except (OSError, MemoryError) as cause:
            error = cause
        if path.exists():
            self.unreadable[path] = describe(error) or "out of memory"

    def copied_to(self, folder: Path) -> "FeatureStore":
        """The same entries, read from a copy of their shards."""
        other = copy.copy(self)
        other.folder = folder
        return other

    def holds(self, keys: np.ndarray) -> np.ndarray:
        return np.isin(keys, self._keys)

    def shard_path(self, keys: Iterable[bytes]) -> Path:
        """Named by its entries, so two jobs that compute the same shard write the same file."""
        return self.folder / f"{hashlib.sha256(b''.join(keys)).hexdigest()[:32]}{SHARD_SUFFIX}"

    def write(self, keys: list[bytes], entries: list[list[Tensor]]) -> None:
        # Channels last: the order in which convolutions want them back.
        tensors = {
            f"{key.decode()}/{index}": tensor.permute(0, 2, 3, 1).contiguous()
            for key, entry in zip(keys, entries, strict=True)
            for index, tensor in enumerate(entry)
        }
        write_file(self.shard_path(keys), safetensors.torch.save(tensors))

    def path_of(self, key: bytes) -> Path:
        return self.folder / f"{os.fsdecode(self._shards[np.searchsorted(self._keys, key)])}{SHARD_SUFFIX}"

    def read(self, key: bytes) -> list[Tensor]:
        """An entry's tensors, each (V, C, H, W).

        Mapped afresh each time, so the process never holds the whole store.
        """
        path = self.path_of(key)
        try:
            with _open_shard(path) as shard:
                names = sorted(name for name in shard.keys() if name.startswith(key.decode()))  # noqa: SIM118
                return [shard.get_tensor(name).permute(0, 3, 1, 2) for name in names]
        except _SHARD_ERRORS as error:
            raise MissingFeatures(f"{as_text(str(path))} is gone or cannot be read") from error


class ResidentStore:
    """A store whose entries stay on a device once they have been read."""

    def __init__(self, store: FeatureStore, device: torch.device) -> None:
        self._store, self._device = store, device
        self._entries: dict[bytes, list[Tensor]] = {}

    def read(self, key: bytes) -> list[Tensor]:
        if key not in self._entries:
            self._entries[key] = [each.to(self._device) for each in self._store.read(key)]
        return self._entries[key]


class StoredDataset(DetectionDataset):
    """Streams the pixels of a batch whose stored features have gone, which gives the same result."""

    warning_is_due: Tensor | None = None  # a flag in shared memory, so that one loader worker speaks for all

    def batch(self, indices: np.ndarray, augmentation: Augmentation | None = None) -> Batch:
        try:
            return super().batch(indices, augmentation)
        except MissingFeatures as error:
            if self.warning_is_due is not None and self.warning_is_due:
                self.warning_is_due.fill_(False)
                say(f"Features: {error}. Going on from the images, more slowly; stop and resume to store them again.")
        streamed = copy.copy(self)
        streamed.store = None
        return streamed.batch(indices, augmentation)
