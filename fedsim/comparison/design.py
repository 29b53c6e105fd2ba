"""What a comparison consists of, as compare.json keeps it."""

import json
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from fedsim.common.errors import InputError
from fedsim.common.files import write_atomically
from fedsim.report import wording
from fedsim.scenario.compare import FINAL, TableSettings
from fedsim.store import FORMAT

DESIGN = "compare.json"


@dataclass(frozen=True)
class Cell:
    arm: str
    condition: dict[str, Any]
    """The grid's values that change the problem. Each condition has its own lines in the table."""
    point: dict[str, Any]
    """The grid's values that are tuned."""
    seed: int
    rounds: int
    stored_as: str | None = None
    """The variant's name from before the files in the grid moved."""
    fold: str | None = None
    """The run's `data.fold` or `data.test_site`."""

    @property
    def repeat(self) -> str:
        """What tells the runs of one variant apart, and pairs them with those of another."""
        return f"seed {self.seed}" if self.fold is None else f"fold {wording.one_line(self.fold)}, seed {self.seed}"

    @property
    def grid(self) -> dict[str, Any]:
        return self.condition | self.point

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [wording.one_line(self.arm), describe_values(self.grid), self.repeat]))

    @property
    def variant(self) -> str:
        """A file name for the arm and the grid's values. It never depends on what else is compared."""
        if self.stored_as:
            return self.stored_as
        if not self.grid and self.arm == wording.slug(self.arm):
            return self.arm
        digest = sha256(json.dumps([self.arm, self.grid], sort_keys=True).encode()).hexdigest()[:8]
        values = (f"{key.rpartition('.')[2]} {as_text(value)}" for key, value in sorted(self.grid.items()))
        return f"{wording.slug(' '.join([self.arm, *values]))}-{digest}".lstrip("-")

    @property
    def folder(self) -> str:
        if self.fold is None:
            return f"cells/{self.variant}-seed{self.seed}"
        name = wording.slug(self.fold.replace("/", "of"))
        if name.replace("of", "/") != self.fold != name:
            name += f"-{sha256(self.fold.encode()).hexdigest()[:8]}"
        return f"cells/{self.variant}-seed{self.seed}-fold-{name}"


@dataclass(frozen=True)
class Attempt:
    """A trial of a search."""

    cell: Cell
    status: str
    """`finished`, `pruned`, `diverged` or `failed`."""
    rounds: int
    metric: str | None = None
    value: float | None = None
    """The metric on validation rows when the trial ended."""
    error: str | None = None


@dataclass(frozen=True)
class Design:
    cells: list[Cell]
    metric: str | None
    better: str
    target: float | None
    notes: list[str]
    began_in_format_1: bool = False
    folds: int | str | None = None
    """The value of `compare.folds`."""
    round: str = FINAL
    table: TableSettings = field(default_factory=TableSettings)
    budget: int | None = None
    """The budget of each search, in whole runs."""
    attempts: list[Attempt] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        stored = {"format": FORMAT} | asdict(self) | {"table": self.table.model_dump()}
        write_atomically(folder / DESIGN, json.dumps(stored, indent=1).encode())

    @classmethod
    def read(cls, folder: Path) -> "Design":
        path = folder / DESIGN
        try:
            stored = json.loads(path.read_bytes())
            if (found := stored.pop("format")) > FORMAT:
                raise InputError(f"{path}: it has format {found}, and this fedsim reads {FORMAT}. Upgrade fedsim.")
            stored["cells"] = [Cell(**cell) for cell in stored["cells"]]
            stored["attempts"] = [Attempt(**own | {"cell": Cell(**own["cell"])}) for own in stored.get("attempts", [])]
            stored["table"] = TableSettings(**stored.get("table", {}))
            return cls(**{"began_in_format_1": found == 1} | stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path}: it cannot be read ({error}). `fedsim compare --resume` writes it again."
            ) from None


def holds_comparison(folder: Path) -> bool:
    return (folder / DESIGN).is_file()


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def describe_values(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={wording.one_line(as_text(value))}" for key, value in values.items())
