"""Import the functions that a configuration names, and note which files they came from."""

import contextlib
import functools
import hashlib
import importlib
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_PACKAGES = "jaxrobust", "jaxrobust_kernels"
_PATH = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")


class Importer:
    """Finds modules in ``folder`` first. As a context, it leaves Python's imports as they were.

    The folder is searched only once a function is asked for, so other configs run nothing.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder and folder.resolve()
        self._before = set(sys.modules)
        self._named: set[str] = set()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Importer":
        return self

    def __exit__(self, *_: Any) -> None:
        self._undo.close()

    def _begin(self) -> None:
        if self._folder:
            sys.path.insert(0, str(self._folder))
            self._undo.callback(sys.path.remove, str(self._folder))
        # Python would take a stale bytecode file for a source that was edited in the same second.
        self._undo.callback(setattr, sys, "dont_write_bytecode", sys.dont_write_bytecode)
        sys.dont_write_bytecode = True
        self._undo.callback(self._forget)
        importlib.invalidate_caches()

    def _forget(self) -> None:
        """Another config may have other modules of these names."""
        for name, file in self._own_modules().items():
            if self._folder and file.is_relative_to(self._folder):
                del sys.modules[name]

    def function(self, key: str, path: Any) -> Callable[..., Any]:
        """The function at ``path``, which is the value of this ``key`` of the config."""
        if not (isinstance(path, str) and (parts := _PATH.fullmatch(path))):
            raise ValueError(f'{key} must be an import path like "module:function", not {path!r}.')
        if not self._named:
            self._begin()
        name, attributes = parts[1], parts[2].split(".")
        self._named.add(name)
        self._require_unshadowed(name.partition(".")[0])
        with explained(f"{key} = {path!r} could not be imported"):
            found: Any = functools.reduce(getattr, attributes, importlib.import_module(name))
        if not callable(found):
            raise ValueError(f"{key} = {path!r} is not a function.")
        function: Callable[..., Any] = found
        return function

    def _require_unshadowed(self, top: str) -> None:
        if self._folder is None or top not in sys.modules:
            return
        loaded = _file(sys.modules[top])
        for file in self._folder / f"{top}.py", self._folder / top / "__init__.py":
            if file.exists() and file.resolve() != loaded:
                raise ValueError(f"Python has another module named {top!r}; rename {file}.")

    def _own_modules(self) -> dict[str, Path]:
        """The files of the modules imported since the start, other than installed ones."""
        return {
            name: file
            for name in sys.modules.keys() - self._before
            if name.partition(".")[0] not in _PACKAGES
            and (file := _file(sys.modules[name]))
            and not _is_installed(file)
        }

    def sources(self) -> dict[str, str]:
        """A digest of each module that was named, and of the user's own that those imported."""
        named = {name: file for name in self._named if (file := _file(sys.modules[name]))}
        files = sorted((self._own_modules() | named).items())
        return {name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files}


def _is_installed(file: Path) -> bool:
    return any(file.is_relative_to(folder) for folder in _installation())


@functools.cache
def _installation() -> list[Path]:
    folders = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")
    return [Path(folder).resolve() for folder in folders]


def _file(module: Any) -> Path | None:
    name = getattr(module, "__dict__", {}).get("__file__")  # A lazy module would load on getattr.
    return Path(name).resolve() if isinstance(name, str) and Path(name).is_file() else None


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn any error of the user's code into one line, with the place where it arose."""
    try:
        yield
    except Exception as error:
        own = [
            f" ({file.name}, line {line})"
            for frame, line in traceback.walk_tb((error.__cause__ or error).__traceback__)
            if (file := Path(frame.f_code.co_filename)).is_file()
            and not _is_installed(file.resolve())
            and frame.f_globals.get("__name__", "").partition(".")[0] not in _PACKAGES
        ]
        raise ValueError(f"{what}: {type(error).__name__}: {error}{''.join(own[-1:])}") from error
