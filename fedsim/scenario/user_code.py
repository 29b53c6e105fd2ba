"""Loading the user's own files, and telling when they have changed."""

import ast
import copy
import inspect
import sys
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any

from fedsim.common.errors import is_users_file

_PREFIX = "fedsim_user_"


def load_file(path: Path) -> ModuleType:
    """Run a Python file as a module, once for each content that it has. It may import what is beside it."""
    source = path.read_bytes()
    name = _PREFIX + sha256(bytes(path) + source).hexdigest()[:16]
    if name not in sys.modules:
        make_importable(path.parent)
        make_importable(root := package_root(path.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__, module.__package__ = str(path), ".".join(path.parent.relative_to(root).parts)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def package_root(folder: Path) -> Path:
    """The folder above any package, from which its modules are imported by their full names."""
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder


def make_importable(folder: Path) -> None:
    # Last on the path, so that a user's random.py cannot replace the standard one.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def is_built_model(value: Any) -> bool:
    """Whether this is a network or an estimator itself, and not code that makes one."""
    return not inspect.isclass(value) and (hasattr(value, "named_parameters") or hasattr(value, "partial_fit"))


def copy_of(model: Any) -> Any:
    """A deep copy. Torch refuses one of a computed weight, as pruning and the older weight norm leave them."""
    layers = model.modules() if hasattr(model, "modules") else ()
    computed = (value for layer in layers for value in vars(layer).values() if getattr(value, "grad_fn", None))
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


def reference_to(target: Any) -> str:
    """The name by which a scenario refers to a class or a function. A built model's is a digest of it."""
    if is_built_model(target):
        from fedsim.common.parts import tensors_sha256  # it loads torch

        state = target.state_dict() if hasattr(target, "state_dict") else {}
        state = {name: value for name, value in state.items() if hasattr(value, "shape")}  # not its extra state
        digest = sha256(f"{target!r} {tensors_sha256(state)}".encode()).hexdigest()
        return f"<{type(target).__name__} {digest[:12]}>"
    module = str(getattr(target, "__module__", ""))
    file = getattr(sys.modules.get(module), "__file__", None)
    home = Path(file).resolve() if file and module.startswith(_PREFIX) else module
    return f"{home}:{getattr(target, '__qualname__', type(target).__name__)}"


def code_digests(target: Any, named_file: Path | None = None) -> dict[str, str]:
    """A digest for each file behind a class or function: its own, its bases', and the user's files they import."""
    pending: list[tuple[Path, Path]] = [(named_file, named_file.parent)] if named_file else []
    for owner in inspect.getmro(target) if inspect.isclass(target) else [target]:
        module = sys.modules.get(getattr(owner, "__module__", ""))
        file = getattr(module, "__file__", None)
        if not module or not file or module.__name__.partition(".")[0] == "fedsim" or not Path(file).is_file():
            continue
        if owner is target or is_users_file(file):
            packages = module.__name__.count(".") + file.endswith("__init__.py")
            pending.append((Path(file), Path(file).resolve().parents[packages]))
    return _with_imports(pending)


def file_digests(path: Path) -> dict[str, str]:
    """A digest for a file of code and for each of the user's files that it imports. None of them is run."""
    return _with_imports([(path, path.parent)])


def _with_imports(pending: list[tuple[Path, Path]]) -> dict[str, str]:
    """Each file comes with the folder from which its imports start."""
    digests = {}
    while pending:
        path, root = pending.pop()
        if str(path) not in digests:
            source = path.read_bytes()
            digests[str(path)] = sha256(source).hexdigest()
            if is_users_file(str(path)):
                roots = dict.fromkeys([root, package_root(root)])
                pending += [(found, root) for each in roots for found in imported_files(source, path, each)]
    return digests


def imported_files(source: bytes, path: Path, root: Path) -> Iterator[Path]:
    """The files under `root` that a file imports. They are read, not run, so imports inside functions count too."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            start, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(path.parents):
            start = path.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for name in names:
            if start == root and name.partition(".")[0] == "fedsim":
                continue
            folder = start
            for word in name.split("."):
                yield from (file for file in (folder / f"{word}.py", folder / word / "__init__.py") if file.is_file())
                folder /= word
