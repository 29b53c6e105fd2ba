"""A client's rows as instances: MPS files, or a family and its number of blocks."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fedsim import InputError, Written
from fedsim.clients.optimization.branch_and_cut.families import FAMILIES, MOST_BLOCKS
from fedsim.clients.optimization.branch_and_cut.gomory import gomory_cuts
from fedsim.clients.optimization.branch_and_cut.mps import read_mps
from fedsim.clients.optimization.branch_and_cut.problem import Problem
from fedsim.clients.optimization.branch_and_cut.simplex import Solver
from fedsim.toolkit.options import suggest

CUTS_FOR_A_FILE = 10
Family = Literal["close-cuts", "misleading-cuts", "branching", "scaled"]


def family_rows(
    families: Annotated[tuple[Family, ...], Field(min_length=1)] | None = None,
    blocks: Annotated[int, Field(ge=1, le=MOST_BLOCKS)] = 7,
) -> list[dict[str, object]]:
    """Each family at every size up to `blocks`."""
    return [{"family": family, "blocks": size} for family in families or FAMILIES for size in range(1, blocks + 1)]


@dataclass(frozen=True)
class Instance:
    name: str
    row: int
    """The index of its row in the source."""
    path: Path | None = None
    family: str = ""
    blocks: int = 0

    @property
    def solver(self) -> Solver:
        """Files use highspy, which they need anyway and which has warm starts. Families need no extra."""
        return "highspy" if self.path else "scipy"

    def load(self, budget: int | None = None, cut_rows: str | None = None, floor: float | None = None) -> Problem:
        """Build the problem. Each argument that is given overrides the instance's own value."""
        if self.path:
            problem = replace(read_mps(self.path, cut_rows), budget=CUTS_FOR_A_FILE)
            if problem.pool is None and budget != 0:
                problem = replace(problem, pool=gomory_cuts(problem))
        else:
            problem = FAMILIES[self.family](self.blocks)
        return replace(problem, budget=problem.budget if budget is None else budget, floor=floor or problem.floor)


def instances_of(cells: Written) -> list[Instance]:
    rows = cells.rows.tolist()
    if "path" in cells:
        names = cells.texts("file" if "file" in cells else "path")
        return [Instance(*each) for each in zip(names, rows, cells.paths(), strict=True)]
    if "family" not in cells:
        raise InputError(f"{cells.origin}: it names no instances. Give MPS files, or the columns family and blocks.")
    found = []
    for index, (text, blocks) in enumerate(zip(cells.texts("family"), cells.numbers("blocks"), strict=True)):
        if (family := text.strip().lower()) not in FAMILIES:
            raise cells.fault(index, "family", f"is not a family. {suggest(family, FAMILIES)}")
        if blocks not in range(1, MOST_BLOCKS + 1):
            raise cells.fault(index, "blocks", f"is not a whole number from 1 to {MOST_BLOCKS}. Correct it.")
        found.append(Instance(f"{family}-{blocks:g}", rows[index], None, family, int(blocks)))
    return found
