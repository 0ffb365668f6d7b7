"""A copy of the user's own code, and running it. A copy travels inside the settings to ranks, jobs and trials."""

import hashlib
import os
import re
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from detector.config.fields import hidden_table
from detector.config.importer import import_object
from detector.utils.errors import UserError
from detector.utils.files import write_file
from detector.utils.home import state_folder

_loaded: dict[str, Any] = {}


def is_code(value: object) -> bool:
    """Whether it reads FILE.py:name or package.module:name."""
    is_named = isinstance(value, str) and re.fullmatch(r"(.+\.py|[^\W\d][\w.]*):[^\W\d][\w.]*", value, re.DOTALL)
    return bool(is_named) and not os.path.exists(str(value))


@dataclass(frozen=True)
class Code:
    spec: str  # FILE.py:name or package.module:name
    module: str
    files: dict[str, bytes]  # by their paths from the import root
    origins: dict[str, str]  # where each file was
    is_trusted: bool = False  # the user named it, or passed --trust-code. Never read from a file

    @property
    def name(self) -> str:
        return self.spec.rpartition(":")[2]

    @cached_property
    def digest(self) -> str:
        """Changes with any of the files, but not with where they lie."""
        # cloudpickle gives each TypeVar a random name, which means nothing.
        files = {
            name: re.sub(rb"\x8c [0-9a-f]{32}", b"", content) if name.endswith(".pickle") else content
            for name, content in sorted(self.files.items())
        }
        return hashlib.sha256(repr((self.module, self.name, files)).encode()).hexdigest()[:20]

    @cached_property
    def _identity(self) -> str:
        """Covers every byte, and the paths too, as code can read files beside itself."""
        content = (self.spec, self.module, sorted(self.files.items()), sorted(self.origins.items()))
        return hashlib.sha256(repr(content).encode()).hexdigest()

    @property
    def _trust_file(self) -> Path:
        return state_folder() / "trusted-code" / self._identity

    def remember_as_own(self) -> None:
        """Let this account load it from a run or model from now on."""
        with suppress(OSError):  # then that needs --trust-code
            write_file(self._trust_file, "")

    def _is_own(self) -> bool:
        return os.path.isfile(self._trust_file) and self._trust_file.stat().st_uid == os.geteuid()

    def require_trust(self) -> None:
        if not (self._identity in _loaded or self.is_trusted or self._is_own()):
            raise UserError(
                f"This run or model brings its own code, {self.spec}, which this account has not run before. "
                "Read it in the run's code/ folder. If you trust it, pass --trust-code (trust_code=True in Python)."
            )

    def load(self) -> Any:
        """The class or function. Code that is neither this account's own nor trusted is refused before any runs."""
        self.require_trust()
        if self._identity not in _loaded:
            try:
                _loaded[self._identity] = import_object(
                    self._identity, self.module, self.name, self.files, self.origins
                )
            except Exception as error:
                raise self.failure(error, "could not be loaded") from None
        return _loaded[self._identity]

    def failure(self, error: Exception, what: str) -> UserError:
        """With the lines of the user's own files that led to it."""
        names = tuple(os.path.basename(name) for name in self.files)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(names)]
        lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
        return UserError(f"{self.spec} {what}:\n{''.join(lines).rstrip()}")


@dataclass(frozen=True, kw_only=True)
class WithCode:
    """Settings that carry the code that they name."""

    code: dict[str, Code] = hidden_table()

    def own_code(self, spec: str) -> Code:
        if spec not in self.code:  # never from the file itself: a run from elsewhere could name any
            raise UserError(f"The run or model names the code {spec}, and has no copy of it.")
        return self.code[spec]

    def require_trust(self) -> None:
        for code in self.code.values():
            code.require_trust()
