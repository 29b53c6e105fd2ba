"""Running one cell, in whichever process."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsim.common.errors import held_warnings, wording_of
from fedsim.engine.observer import Callbacks, Observer, Watched
from fedsim.engine.run import run_document
from fedsim.scenario.document import Document


@dataclass(frozen=True)
class Outcome:
    error: str | None
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Job:
    document: Document
    path: Path
    callbacks: Callbacks
    autos: dict[str, Any]
    """Values for those of the runtime's settings that are `auto`."""

    def run(self) -> Outcome:
        with held_warnings() as warnings:
            try:
                run_document(self.document, self.path, True, Watched(Observer(), self.callbacks), self.autos)
            except Exception as error:
                return Outcome(wording_of(error), warnings)
        return Outcome(None, warnings)
