"""Folders that commands write to. A file there is replaced only if a command wrote it and nobody changed it since."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from detector.utils.errors import UserError
from detector.utils.files import OUTPUT_MARKER, replacing

# What a file is to a reader of data. A result is never data. A data set, of true labels or of predictions, is data
# when its own folder is named, and no part of a folder around it. Labels belong to the user's images beside them, so
# they are data wherever those are.
Role = Literal["result", "dataset", "predictions", "labels"]

_RESULTS_OF_FORMAT_1 = ("predictions.json", "coco_results.json", "comp4_det_test_*.txt", "classes.txt")
_PICTURES_OF_FORMAT_1 = ("classes", "box-sizes", "samples", "preprocessed", "grid", "targets")


class _Entry(NamedTuple):
    digests: list[str]  # two while the file is being replaced; none if its content was not recorded
    size: int | None
    role: Role


def _digest(path: str | Path) -> str:
    if os.path.islink(path):
        return f"link to {os.readlink(path)}"
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 16):
            digest.update(chunk)
    return digest.hexdigest()[:32]


class OutputFolder:
    """Names are relative to the folder, with forward slashes. What is written through it gets its `role`.

    The record is a log of JSON lines, in which a name's last line counts. A write only appends to it.
    """

    def __init__(self, path: Path, role: Role = "result") -> None:
        self.path, self.role, self._record = path, role, path / OUTPUT_MARKER
        self._entries: dict[str, _Entry] = {}
        self._bytes_read = 0
        self._catch_up()
        self._unlogged = _files_of_format_1(path) if self._record.is_file() and not self._bytes_read else {}
        self._entries |= self._unlogged

    def may_write(self, name: str) -> bool:
        path = os.path.join(self.path, name)
        try:
            os.lstat(path)
            digest = _digest(path)
        except FileNotFoundError:
            return True
        except OSError:  # a folder, a file where a folder must be, or a file that we may not read
            return False
        if digest not in self._digests(name):
            self._catch_up()  # another command may have written it meanwhile
        return digest in self._digests(name)

    def check(self, names: Iterable[str], advice: str = "Choose another --out.") -> None:
        """Refuse at once, before any work is done or any file replaced."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"{nearest} is not a folder that you can write to. Choose another.")
        if taken := [name for name in names if not self.may_write(name)]:
            others = f" The same goes for {len(taken) - 1} more." if len(taken) > 1 else ""
            raise self._refusal(taken[0], f"{advice}{others}")

    @contextmanager
    def replacing(self, name: str, role: Role | None = None) -> Iterator[Path]:
        """Yield a temporary path that becomes the file if the block ends well."""
        with replacing(self.path / name) as partial:
            yield partial
            if not self.may_write(name):
                raise self._refusal(name, "Move it away, and try again.")
            entry = self._entry_of(partial)._replace(role=role or self.role)
            # Logged before the rename too, so that either content is known after a kill.
            self._log({name: entry._replace(digests=[*self._digests(name), *entry.digests])})
        if len(self._digests(name)) > 1:
            self._log({name: entry})

    def write(self, name: str, content: bytes | str, role: Role | None = None) -> None:
        with self.replacing(name, role) as partial:
            partial.write_bytes(content.encode(errors="surrogateescape") if isinstance(content, str) else content)

    def adopt(self, names: Iterable[str]) -> None:
        """Count files that are already here as ours."""
        self._log({name: self._entry_of(self.path / name) for name in names})

    def remove(self, names: Iterable[str]) -> int:
        """Delete those of these files that are ours and unchanged, and count them."""
        ours = [name for name in names if os.path.lexists(self.path / name) and self.may_write(name)]
        for name in ours:
            (self.path / name).unlink()
        self._log(dict.fromkeys(ours))
        return len(ours)

    def roles(self) -> dict[str, Role]:
        """The role of each recorded name. Its file may have been changed or deleted since."""
        return {name: entry.role for name, entry in self._entries.items()}

    def role_of(self, name: str) -> Role | None:
        """None for the user's file. Only sizes are compared, so that listing a folder reads no file."""
        entry = self._entries.get(name)
        if entry and entry.role == "result" and entry.size is not None:
            return entry.role if os.lstat(os.path.join(self.path, name)).st_size == entry.size else None
        return entry.role if entry else None

    def _entry_of(self, path: Path) -> _Entry:
        return _Entry([_digest(path)], path.lstat().st_size, self.role)

    def _digests(self, name: str) -> list[str]:
        return self._entries[name].digests if name in self._entries else []

    def _refusal(self, name: str, advice: str) -> UserError:
        if name not in self._entries:
            cause = "is not from detector"
        elif self._digests(name):
            cause = "was changed since detector wrote it"
        else:
            cause = "may have been changed since an earlier release wrote it"
        return UserError(f"{self.path / name} {cause}, and would be overwritten. {advice}")

    def _catch_up(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError), self._record.open("rb") as file:
            file.seek(self._bytes_read)
            lines = file.read().decode(errors="replace").split("\n")
            self._bytes_read = file.tell()
            for line in filter(None, lines):
                with suppress(ValueError, TypeError):  # a writer was killed in the middle of it
                    name, fields = json.loads(line)
                    self._set(name, fields and _Entry(*fields))

    def _set(self, name: str, entry: _Entry | None) -> None:
        if entry:
            self._entries[name] = entry
        else:
            self._entries.pop(name, None)

    def _log(self, changes: Mapping[str, _Entry | None]) -> None:
        if not changes:
            return
        with self._record.open("a") as file:
            file.write("".join(f"\n{json.dumps(change)}" for change in {**self._unlogged, **changes}.items()))
        self._unlogged = {}
        for name, entry in changes.items():
            self._set(name, entry)


def _files_of_format_1(folder: Path) -> dict[str, _Entry]:
    """What `predict` and `inspect` wrote under an empty marker. Only the names tell, so none of it is replaced."""
    results = [path for pattern in _RESULTS_OF_FORMAT_1 for path in folder.glob(pattern)]
    beside = [*folder.glob("images/**/*.jpg"), *folder.glob("labels/**/*.txt")] if results else []
    is_yolo = (folder / "classes.txt").exists()
    pictures = [path for name in _PICTURES_OF_FORMAT_1 for path in folder.glob(f"{name}.png")]
    entries = {}
    for path in (*results, *beside, *pictures):
        name = path.relative_to(folder).as_posix()
        is_data = is_yolo and name.startswith(("images/", "labels/", "classes.txt"))
        entries[name] = _Entry([], None, "predictions" if is_data else "result")
    return entries
