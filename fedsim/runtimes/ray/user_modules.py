"""Taking the user's Python files to workers that have no copy of them."""

import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from fedsim.common.errors import is_users_file
from fedsim.scenario.user_code import imported_files

Modules = dict[str, tuple[str, bytes]]
"""By a module's name, its path and its source."""
_PACKAGE = "__init__.py"


def gather() -> Modules:
    """The user's modules that are loaded here, and those that they would import later. Ray sends `__main__`'s own."""
    pending = list(_loaded())
    modules: Modules = {}
    while pending:
        name, path, root = pending.pop()
        if name not in modules:
            modules[name] = str(path), (source := path.read_bytes())
            for file in imported_files(source, path, root):
                if found := _name_of(file, root):
                    pending.append((found, file, root))
    modules.pop("__main__", None)
    return modules


def install(modules: Modules) -> None:
    sys.meta_path.insert(0, _Finder(modules))


def _loaded() -> Iterator[tuple[str, Path, Path]]:
    """Each module's name, its file, and the folder that its imports start from."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # getattr would wake a lazy module
        if not isinstance(file, str) or not file.endswith(".py") or name.partition(".")[0] == "fedsim":
            continue
        if is_users_file(file) and os.path.isfile(file):
            folders = Path(file).absolute().parents
            depth = name.count(".") + file.endswith(_PACKAGE)
            yield name, Path(file).absolute(), folders[min(depth, len(folders) - 1)]


def _name_of(file: Path, root: Path) -> str | None:
    """The name that imports this file here. None if it means something else, as it does for a user's random.py."""
    if not file.is_relative_to(root):
        return None
    words = (file.parent if file.name == _PACKAGE else file.with_suffix("")).relative_to(root).parts
    try:
        spec = find_spec(words[0]) if words else None
    except (ImportError, ValueError):
        return None
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    is_meant = any(place and Path(place).absolute().parent == root for place in places)
    return ".".join(words) if is_meant else None


class _Finder:
    """Imports what was sent, so that a node's older copy of a file is never run."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._parents = {name.rsplit(".", cut)[0] for name in modules for cut in range(1, name.count(".") + 1)}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._modules and name not in self._parents:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if not isinstance(finder, _Finder))
        own = next(filter(None, others), None)
        if name not in self._modules:
            return own or ModuleSpec(name, None, is_package=True)
        file, source = self._modules[name]
        if own and own.origin and os.path.isfile(own.origin) and Path(own.origin).read_bytes() == source:
            return own  # it also finds the files beside it
        spec = ModuleSpec(name, self, origin=file, is_package=file.endswith(_PACKAGE))  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes the usual one."""

    def exec_module(self, module: ModuleType) -> None:
        file, source = self._modules[module.__name__]
        exec(compile(source, file, "exec"), vars(module))
