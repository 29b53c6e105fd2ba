"""Building a comparison's cells before any is trained, so that bad input costs no training."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedsim.common.errors import ChangedRun, held_warnings
from fedsim.common.registry import RAY
from fedsim.comparison import resuming
from fedsim.comparison.design import Cell
from fedsim.comparison.expansion import Expansion, naming
from fedsim.data.preprocessor import Preprocessor
from fedsim.engine.build import build_federation
from fedsim.engine.resume import check_resume
from fedsim.runtimes.federation import Federation
from fedsim.scenario.document import Document
from fedsim.scenario.schema import RuntimeSettings
from fedsim.store.folder import holds_checkpoint


@dataclass
class Survey:
    """What building the cells shows, before any is trained."""

    resolved: dict[str, dict[str, Any]] = field(default_factory=dict)
    finished: set[str] = field(default_factory=set)
    threads: int = 1
    has_personalised_arm: bool = False
    warnings: list[str] = field(default_factory=list)
    unsavable: dict[str, str] = field(default_factory=dict)
    """By arm, why it saves no model in the model's own format."""
    on_ray: dict[str, RuntimeSettings] = field(default_factory=dict)
    """The runtime settings of the cells that run on Ray, by folder."""
    changed: list[tuple[Cell, list[str]]] = field(default_factory=list)
    """The stored cells that cannot resume, and why."""

    def clusters(self, expansion: Expansion) -> dict[str, RuntimeSettings]:
        """`on_ray` by variant, since only one cell of each may have been built."""
        cells = expansion.design.cells
        return {cell.variant: self.on_ray[cell.folder] for cell in cells if cell.folder in self.on_ray}


def survey_cells(
    expansion: Expansion,
    own: list[Cell],
    path: Path | None,
    resume: bool,
    trial: Callable[[Federation], None] = lambda _: None,
) -> Survey:
    """Build one cell of each variant, and each that has begun."""
    survey, mine = Survey(), {cell.folder for cell in own}
    fresh: dict[str, Preprocessor] = {}
    stored = resuming.stored_defaults(expansion, path) if path else {}
    with held_warnings() as warnings:
        for cell in expansion.design.cells:
            document = expansion.documents[cell.folder]
            with naming(cell):
                federation = _resumed(cell, document, path, resume, survey) if path and cell.folder in mine else None
                if federation is None:
                    if cell.variant not in fresh:
                        federation = build_federation(document)
                        fresh[cell.variant] = federation.partition.dataset.preparation
                        with document.locating():
                            trial(federation)
                    resuming.keep_positive(cell, document, fresh[cell.variant], stored)
            if federation is None:
                continue
            survey.unsavable |= {cell.arm: reason} if (reason := federation.spec.unsavable) else {}
            survey.has_personalised_arm |= federation.spec.personalised
            survey.resolved[cell.folder] = federation.settings.model_dump()
            if federation.settings.runtime.name == RAY:
                survey.on_ray[cell.folder] = federation.settings.runtime
            else:
                survey.threads = max(survey.threads, federation.plan.threads)
    survey.warnings = warnings
    return survey


def _resumed(cell: Cell, document: Document, path: Path, resume: bool, survey: Survey) -> Federation | None:
    """None for a cell that has not begun, or that would have to start again."""
    if not holds_checkpoint(path / cell.folder):
        return None
    resuming.restate_positive(document, path / cell.folder)
    try:
        federation, is_finished = check_resume(document, path / cell.folder, resume)
    except ChangedRun as error:
        survey.changed.append((cell, error.changes))
        return None
    survey.finished |= {cell.folder} if is_finished else set()
    return federation


def with_rounds(expansion: Expansion, survey: Survey) -> Expansion:
    """Only a built cell knows its rounds, because a strategy may have a default of its own."""
    cells = expansion.design.cells
    rounds = {cell.variant: survey.resolved[cell.folder]["rounds"] for cell in cells if cell.folder in survey.resolved}
    design = replace(expansion.design, cells=[replace(cell, rounds=rounds[cell.variant]) for cell in cells])
    return replace(expansion, design=design)
