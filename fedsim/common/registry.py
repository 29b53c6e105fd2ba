"""Names and what they stand for. Nothing is imported until a scenario asks for it."""

from dataclasses import dataclass
from importlib import import_module, metadata
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class Entry:
    """One name in a registry. Its code is imported only when a scenario uses the name.

    Attributes:
        target: Where the code is, as `package.module:Name`.
        summary: The line that `fedsim list` shows.
    """

    target: str
    summary: str


@dataclass(frozen=True)
class Kind:
    """One sort of pluggable thing."""

    plural: str
    package: str
    """The package whose `REGISTRY` holds the built-in entries."""
    provided: tuple[str, ...] = ()
    """Arguments that the framework passes, and that are therefore no options."""

    def built_in(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = import_module(self.package).REGISTRY
        return entries

    @property
    def default(self) -> str:
        """The first entry is the one that a scenario gets if it names none."""
        return next(iter(self.built_in()))

    def entries(self) -> dict[str, Entry]:
        """The built-in entries, then those of installed packages' entry points."""
        entries = dict(self.built_in())
        for point in metadata.entry_points(group=f"fedsim.{self.plural}"):
            entries.setdefault(point.name, Entry(point.value, f"Installed: {point.value}"))
        return entries


RAY, DEPLOYMENT = "ray", "deployment"
"""The runtimes under which other settings resolve differently."""
OPTIMIZER = "train.optimizer"

KINDS = {
    "strategy": Kind("strategies", "fedsim.strategies"),
    "selection": Kind("selections", "fedsim.strategies.selection", provided=("base",)),
    "client": Kind("clients", "fedsim.clients"),
    "model": Kind(
        "models",
        "fedsim.models",
        provided=("inputs", "outputs", "shape", "task", "encoder", "preparation", "placement"),
    ),
    "partition": Kind("partitions", "fedsim.data", provided=("labels", "rng")),
    OPTIMIZER: Kind("optimizers", "fedsim.clients.optimizers", provided=("params", "lr", "weight_decay")),
    "callback": Kind("callbacks", "fedsim.engine.callbacks"),
}


def exported(entries: dict[str, Entry], package: str, name: str) -> Any:
    """A registered class by its Python name, for a package's `__getattr__`."""
    for entry in entries.values():
        if entry.target.endswith(f":{name}"):
            return resolve_name(entry.target)
    raise AttributeError(f"module {package!r} has no attribute {name!r}")
