"""Importing a copy of the user's modules under a private package name.

Their names then shadow nothing and nothing shadows them, and two versions of one file can be loaded at once.
"""

import builtins
import functools
import importlib
import importlib.abc
import importlib.util
import os
import pickle
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

PICKLE = "object.pickle"  # the one file of code that has no source file
INSTALLED = "installed.sha256"  # the one file of code in an installed package, which is not copied


def import_object(identity: str, module: str, name: str, files: Mapping[str, bytes], origins: Mapping[str, str]) -> Any:
    if PICKLE in files:
        return pickle.loads(files[PICKLE])
    if INSTALLED not in files:
        importer = _Importer(f"_own_{identity[:16]}", files, origins)
        sys.meta_path.append(importer)  # it stays, for imports inside functions, and answers only for its own package
        module = f"{importer.package}.{module}"
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.InspectLoader):
    def __init__(self, package: str, files: Mapping[str, bytes], origins: Mapping[str, str]) -> None:
        self.package, self._files, self._origins = package, files, origins
        self._paths = {self._module_name(path): path for path in files}
        self._folders = {name.rsplit(".", up)[0] for name in self._paths for up in range(1, name.count(".") + 1)}

    def _module_name(self, path: str) -> str:
        return f"{self.package}.{path.removesuffix('.py').removesuffix('/__init__').replace('/', '.')}"

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_ours = name in self._paths or name in self._folders
        return ModuleSpec(name, self, is_package=self.is_package(name)) if is_ours else None

    def is_package(self, name: str) -> bool:
        return name in self._folders or self._paths[name].endswith("/__init__.py")

    def get_source(self, name: str) -> str:
        return importlib.util.decode_source(self._files[self._paths[name]]) if name in self._paths else ""

    def exec_module(self, module: ModuleType) -> None:
        if not (path := self._paths.get(module.__name__)):
            return
        origin, source = self._origins[path], self._files[path]
        # A traceback shows lines of the named file, so an original that has changed must not be named.
        is_unchanged = os.access(origin, os.R_OK) and Path(origin).read_bytes() == source
        vars(module).update(__file__=origin, __builtins__=vars(builtins) | {"__import__": self._import})
        exec(compile(source, origin if is_unchanged else f"{self.package}/{path}", "exec"), vars(module))

    def _import(self, name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = f"{self.package}.{name.partition('.')[0]}"
        if level or not self.find_spec(top):
            return builtins.__import__(name, scope, local, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[top]
