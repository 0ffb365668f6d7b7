"""Copying the code that a user names, with the local modules that it imports."""

import ast
import hashlib
import importlib.util
import io
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from detector.config.code import Code
from detector.config.importer import INSTALLED, PICKLE
from detector.utils.errors import UserError
from detector.utils.files import MAX_SMALL_FILE_BYTES, as_text, describe, read_limited

_NEVER_COPIED = {"detector", "__main__", *sys.stdlib_module_names}


def read_code(spec: str) -> Code:
    """From FILE.py:name or package.module:name."""
    place, _, name = spec.rpartition(":")
    if not place.endswith(".py"):
        return _module_code(spec, place, _module_file(place))
    file = Path(place).expanduser().resolve()
    if not file.is_file():
        raise UserError(f"{spec}: there is no file {file}.")
    packages = next(depth for depth, folder in enumerate(file.parents) if not (folder / "__init__.py").is_file())
    parts = [*file.parts[-1 - packages : -1], file.stem.replace(".", "_")]
    return _module_code(f"{file}:{name}", ".".join(parts).removesuffix(".__init__"), file)


def object_code(value: Any, setting: str) -> Code:
    """From its file where it can be imported by name; otherwise, as in a script or notebook, pickled whole."""
    module, name = sys.modules.get(getattr(value, "__module__", "")), getattr(value, "__qualname__", "")
    file = getattr(module, "__file__", None) or ""
    if module and module.__name__ != "__main__" and file.endswith(".py") and getattr(module, name, None) is value:
        place = module.__name__ if _is_installed(Path(file)) else Path(file).resolve()
        return _module_code(f"{place}:{name}", module.__name__, Path(file).resolve())
    return _own(f"__main__:{name if name.isidentifier() else setting}", "__main__", {PICKLE: _pickled(value)}, {})


def _own(spec: str, module: str, files: dict[str, bytes], origins: dict[str, str]) -> Code:
    if sum(map(len, files.values())) > MAX_SMALL_FILE_BYTES:
        raise UserError(
            f"{spec} and what it imports or holds come to more than the limit of {MAX_SMALL_FILE_BYTES >> 20} MiB. "
            "Install large libraries, and read large values from files."
        )
    if odd := [as_text(path) for path in (spec, *origins.values()) if as_text(path) != path]:
        raise UserError(f"{odd[0]}: the path of your own code must be UTF-8. Rename or move it.")
    code = Code(spec, module, files, origins, is_trusted=True)
    code.remember_as_own()
    return code


def _is_installed(file: Path) -> bool:
    """Such code belongs to the environment."""
    folders = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return "site-packages" in file.parts or any(
        file.is_relative_to(each) for each in (*folders, str(Path(__file__).parents[1]))
    )


def _file_of(module: str, roots: list[Path]) -> Path | None:
    path = module.replace(".", "/")
    options = (root / name for root in roots for name in (f"{path}/__init__.py", f"{path}.py"))
    return next(filter(os.path.isfile, options), None)


def _module_file(module: str) -> Path:
    """Found without importing anything, in the working folder first."""
    top, roots = module.partition(".")[0], [Path.cwd(), *map(Path, sys.path)]
    with suppress(ImportError, ValueError):
        if (found := importlib.util.find_spec(top)) and found.origin:  # an editable install is not on sys.path
            roots.append(Path(found.origin).parents[1 if found.submodule_search_locations else 0])
    if not (file := _file_of(module, roots)):
        raise UserError(f"There is no module {module!r} here or on Python's path. For a file, write FILE.py:name.")
    return file.absolute()


def _module_code(spec: str, module: str, file: Path) -> Code:
    if _is_installed(file):
        return _own(spec, module, {INSTALLED: hashlib.sha256(file.read_bytes()).hexdigest().encode()}, {})
    roots = [file.parents[module.count(".") + (file.name == "__init__.py")], file.parent]
    # Not all of sys.path: on clusters it holds whole libraries.
    on_path = [Path(each).resolve() for each in sys.path]
    roots += [each for each in (*on_path, Path.cwd()) if file.is_relative_to(each)]
    roots += [each for each in on_path if each == Path.cwd()]
    files, origins, waiting, seen = {}, {}, [module], set()
    while waiting:
        name = waiting.pop()
        found = file if name == module else _file_of(name, roots)
        if name in seen or not found:
            continue
        seen.add(name)
        is_package = found.name == "__init__.py"
        path = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
        try:
            files[path], origins[path] = read_limited(found), str(found)
            waiting += _imported(ast.parse(files[path], found), name if is_package else name.rpartition(".")[0])
        except (OSError, ValueError, SyntaxError, RecursionError) as error:
            raise UserError(f"{found}: {describe(error)}") from None
    return _own(spec, module, files, origins)


def _imported(tree: ast.AST, package: str) -> Iterator[str]:
    """Every name in its import statements that could be a module, with the packages above each and above itself."""
    names = [package] if package else []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # running it will say so
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
    for parts in (name.split(".") for name in names):
        if parts[0] not in _NEVER_COPIED:
            yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _pickled(value: Any) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # cloudpickle takes torch.classes along with any function that says `torch` and `classes`, and knows
            # only plain modules. The same goes for torch.ops.
            if isinstance(value, ModuleType) and type(value) is not ModuleType:
                return importlib.import_module, (value.__name__,)
            reduced = super().reducer_override(value)
            if not isinstance(value, type) or reduced is NotImplemented:
                return reduced
            # Without its tracking id a class loads as a copy. With it, loading here would rewrite the user's own.
            make, arguments, *rest = reduced
            is_id = re.compile("[0-9a-f]{32}").fullmatch
            return make, tuple(None if isinstance(each, str) and is_id(each) else each for each in arguments), *rest

    script = getattr(sys.modules["__main__"], "__file__", None)
    folders = [Path.cwd(), *([Path(script).resolve().parent] if script else [])]
    local = [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in _NEVER_COPIED
        and (file := getattr(module, "__dict__", {}).get("__file__"))
        and module.__name__ == name
        and os.path.isabs(file)
        and any(map(Path(file).is_relative_to, folders))
        and not _is_installed(Path(file))
    ]
    try:
        for module in local:
            cloudpickle.register_pickle_by_value(module)
        Pickler(content := io.BytesIO()).dump(value)
        return content.getvalue()
    except Exception as error:  # pickling runs the object's own code
        raise UserError(f"{value!r} cannot be copied into the run ({error}). Put it in a file of its own.") from None
    finally:
        for module in local:
            cloudpickle.unregister_pickle_by_value(module)
