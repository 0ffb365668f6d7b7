"""Folders that commands write to. A file there is replaced only if a command wrote it and nobody changed it since."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from detector.utils.errors import UserError
from detector.utils.files import OUTPUT_MARKER, replacing


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


class OutputFolder:
    """Names are relative to the folder, with forward slashes."""

    def __init__(self, path: Path) -> None:
        self.path, self._record = path, path / OUTPUT_MARKER
        self._digests: dict[str, set[str]] = defaultdict(set)
        with suppress(FileNotFoundError, NotADirectoryError):
            for line in self._record.read_bytes().splitlines():
                with suppress(ValueError):  # a writer was killed in the middle of it
                    name, digest = json.loads(line)
                    self._digests[name].add(digest)

    def may_write(self, name: str) -> bool:
        path = self.path / name
        return not (path.exists() or path.is_symlink()) or (
            path.is_file() and _digest(path) in self._digests.get(name, ())
        )

    def check(self, names: Iterable[str], advice: str = "Choose another --out.") -> None:
        """Refuse at once, before any work is done or any file replaced."""
        for name in names:
            if not self.may_write(name):
                cause = "was changed since detector wrote it" if name in self._digests else "is not from detector"
                raise UserError(f"{self.path / name} {cause}, and would be overwritten. {advice}")

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path that becomes the file if the block ends well."""
        with replacing(self.path / name) as partial:
            yield partial
            self.check([name])
            self._note(name, _digest(partial))

    def write(self, name: str, content: bytes | str) -> None:
        with self.replacing(name) as partial:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)

    def adopt(self, names: Iterable[str]) -> None:
        """Count files that are already here as ours."""
        for name in names:
            self._note(name, _digest(self.path / name))

    def _note(self, name: str, digest: str) -> None:
        self._digests[name].add(digest)
        with self._record.open("a") as file:
            file.write("\n" + json.dumps([name, digest]))
