"""A comparison from start to end: check every cell, run those that are not finished, and write the results."""

import logging
import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedsim.common.cores import cores
from fedsim.common.errors import ChangedRun, InputError, RunError, brief, held_warnings
from fedsim.common.files import write_atomically
from fedsim.common.registry import RAY
from fedsim.comparison import result, resuming
from fedsim.comparison.design import DESIGN, Cell, holds_comparison
from fedsim.comparison.expansion import Expansion, expand, naming, scenario_text
from fedsim.comparison.job import Job, Outcome
from fedsim.comparison.on_ray import run_on_ray
from fedsim.comparison.pool import run_side_by_side
from fedsim.comparison.result import Comparison
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.sources import Sources, sharing_sources
from fedsim.engine.build import build_federation
from fedsim.engine.observer import Callbacks, build_callbacks
from fedsim.engine.resume import check_resume
from fedsim.engine.trial import try_training
from fedsim.report import wording
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.ray.cluster import require_answer
from fedsim.scenario.document import Document
from fedsim.scenario.schema import RuntimeSettings
from fedsim.store.folder import CHECKPOINT, SCENARIO, holds_bytes, holds_checkpoint, latest_folder, new_folder
from fedsim.store.moving import relocated
from fedsim.store.result import Run
from fedsim.tasks.within_sites import WITHIN_SITE

logger = logging.getLogger("fedsim")

_WARNINGS_PER_CELL = 3


@dataclass
class Survey:
    """What building the cells shows, before any is trained."""

    resolved: dict[str, dict[str, Any]] = field(default_factory=dict)
    finished: set[str] = field(default_factory=set)
    threads: int = 1
    warnings: set[str] = field(default_factory=set)
    unsavable: dict[str, str] = field(default_factory=dict)
    """By arm, why it saves no model in the model's own format."""
    on_ray: dict[str, RuntimeSettings] = field(default_factory=dict)
    """By folder, like `resolved`."""
    changed: list[tuple[Cell, list[str]]] = field(default_factory=list)
    """The stored cells that cannot resume, and why."""


def run_comparison(
    document: Document,
    out: Path | None,
    resume: bool,
    shard: str | None,
    callbacks: Callbacks,
    report: bool,
    redo: bool = False,
) -> Comparison:
    """`redo` resumes too, and starts again the cells whose settings, data or code have changed."""
    if (resume := resume or redo) and holds_comparison(document.folder):
        document = relocated(document, document.folder, {})  # a stored scenario has the paths from before any move
    expansion = expand(document)
    build_callbacks(callbacks)
    path = out or (latest_folder(document.name) if resume else None)
    if path:
        _check_folder(path, may_exist=resume or shard is not None)
        expansion = resuming.with_stored_defaults(resuming.with_stored_names(expansion, path), path)
    own = _share_of(expansion.design.cells, shard, out)
    with sharing_sources() as sources:
        survey = _survey(expansion, own, path, resume)
        if path and survey.changed and not redo:
            raise resuming.offer_to_redo(path, survey.changed)
        with document.locating():
            for address in {runtime.address for runtime in survey.on_ray.values()}:
                require_answer(address)
        expansion = _with_rounds(expansion, survey)
        path = path or new_folder(document.name)
        with _writing(path):
            _begin(path, expansion, scenario_text(document, expansion, survey.resolved), resume)
            for cell, _ in survey.changed:
                resuming.set_aside(path, cell)
                logger.info("%s starts again. Its earlier results are in %s.", cell.label, path / resuming.REPLACED)
        waiting = [cell for cell in own if cell.folder not in survey.finished]
        done = f", of which {len(own) - len(waiting)} are finished" if survey.finished else ""
        logger.info(
            "Writing %s: %s runs%s", path, f"{len(own)} of {len(expansion.documents)}" if shard else len(own), done
        )
        try:
            with closing(_outcomes(expansion, waiting, path, callbacks, survey, sources)) as outcomes:
                by_path = {path / cell.folder: cell for cell in waiting}
                failures = _follow(outcomes, by_path, expansion.design.metric, survey.warnings)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"{path} keeps what is done; --resume continues from there.")
            raise
    with _writing(path):
        comparison = Comparison(path, failures)
        comparison.write(report)
    return comparison


def check_comparison(document: Document) -> tuple[Federation, list[str]]:
    """Build every arm and try a step of it. Gives the first cell, and what there is to say of the whole."""
    expansion = expand(document)
    cells, settings = expansion.design.cells, expansion.settings
    with sharing_sources():
        survey = _survey(expansion, [], None, resume=False, trial=try_training)
        with held_warnings():
            first = build_federation(expansion.documents[cells[0].folder])
    arms = wording.one_line(", ".join(settings.arms), 2000)
    notes = [f"The arm {arm} exports nothing, because {reason}." for arm, reason in survey.unsavable.items()]
    notes += expansion.design.notes
    return first, [f"This is the first of {len(cells):,} runs. Every arm is valid: {arms}.", *notes]


def _survey(
    expansion: Expansion,
    own: list[Cell],
    path: Path | None,
    resume: bool,
    trial: Callable[[Federation], None] = lambda _: None,
) -> Survey:
    """Build one cell of each variant, and each that has begun. Bad input then costs no training."""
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
            survey.resolved[cell.folder] = federation.settings.model_dump()
            if federation.settings.runtime.name == RAY:
                survey.on_ray[cell.folder] = federation.settings.runtime
            else:
                survey.threads = max(survey.threads, federation.plan.threads)
    for warning in dict.fromkeys(warnings):
        logger.warning("%s", warning)
    survey.warnings = set(warnings)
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


def _with_rounds(expansion: Expansion, survey: Survey) -> Expansion:
    """Only a built cell knows its rounds, because a strategy may have a default of its own."""
    cells = expansion.design.cells
    rounds = {cell.variant: survey.resolved[cell.folder]["rounds"] for cell in cells if cell.folder in survey.resolved}
    design = replace(expansion.design, cells=[replace(cell, rounds=rounds[cell.variant]) for cell in cells])
    return replace(expansion, design=design)


def _share_of(cells: list[Cell], shard: str | None, out: Path | None) -> list[Cell]:
    if shard is None:
        return cells
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", str(shard))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard {brief(shard)}: write it as I/N, where I counts from 1 to N. For example: 1/4.")
    if out is None:
        raise InputError("--shard: the shards must share a folder. Give each the same --out.")
    return cells[int(match[1]) - 1 :: int(match[2])]


def _check_folder(path: Path, may_exist: bool) -> None:
    # Looked for first, because another shard writes these files just after compare.json.
    in_the_way = [name for name in (SCENARIO, CHECKPOINT, *result.FILES, DESIGN) if os.path.lexists(path / name)]
    if holds_bytes(path / result.LOCK):
        in_the_way.append(result.LOCK)
    # The lock's folder is made first, so a compare.json without it is someone else's.
    if not (holds_comparison(path) and (path / result.LOCK).parent.is_dir()):
        if in_the_way:
            raise InputError(f"{path}: it holds {in_the_way[0]}, and no comparison to resume. Choose another --out.")
    elif not may_exist:
        raise InputError(
            f"{path}: it already holds a comparison. Add --resume to continue it, or choose another --out."
        )


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Shards take turns at the files that they share."""
    try:
        (path / result.LOCK).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot hold a comparison: {error.strerror}. Choose another --out.") from None
    try:
        with FileLock(path / result.LOCK):
            yield
    except OSError as error:
        raise RunError(
            f"{path}: cannot write the comparison: {error.strerror}. Check that the disk has room."
        ) from None


def _begin(path: Path, expansion: Expansion, scenario: str, resume: bool) -> None:
    if not resume and (path / SCENARIO).is_file() and (path / SCENARIO).read_bytes() != scenario.encode():
        raise InputError(
            f"{path}: its {DESIGN} is of another scenario. Give every shard the same one, or add --resume to extend it."
        )
    expansion.design.write(path)
    write_atomically(path / SCENARIO, scenario.encode())


def _outcomes(
    expansion: Expansion, cells: list[Cell], path: Path, callbacks: Callbacks, survey: Survey, sources: Sources
) -> Generator[tuple[Job, Outcome]]:
    """The cells that run here, and then those of each cluster."""
    runtimes = {cell.variant: runtime for cell in expansion.design.cells if (runtime := survey.on_ray.get(cell.folder))}
    here = [cell for cell in cells if cell.variant not in runtimes]
    yield from _outcomes_here(expansion, here, path, callbacks, survey.threads, sources)
    clusters: dict[tuple[str | None, str], list[Cell]] = {}
    for cell in cells:
        if runtime := runtimes.get(cell.variant):
            clusters.setdefault((runtime.address, runtime.device), []).append(cell)
    for group in clusters.values():
        jobs = [Job(expansion.documents[cell.folder], path / cell.folder, callbacks, {}) for cell in group]
        widest = max((runtimes[cell.variant] for cell in group), key=lambda runtime: int(runtime.threads))
        yield from run_on_ray(jobs, widest, expansion.settings.workers)


def _outcomes_here(
    expansion: Expansion, cells: list[Cell], path: Path, callbacks: Callbacks, threads: int, sources: Sources
) -> Generator[tuple[Job, Outcome]]:
    # A cell keeps the threads that it would have alone, because they can change its hash. Its workers cannot.
    wanted = expansion.settings.workers
    count = min(max(cores() // threads, 1) if wanted == "auto" else wanted, len(cells))
    documents = [expansion.documents[cell.folder] for cell in cells]
    if count > 1 and not _is_plain([list(callbacks), *(document.values for document in documents)]):
        logger.info("Running one at a time, because Python objects stay in this process. Names go side by side.")
        count = 1
    autos = {"workers": 1} if count > 1 else {}
    jobs = [
        Job(document, path / cell.folder, callbacks, autos) for cell, document in zip(cells, documents, strict=True)
    ]
    yield from run_side_by_side(jobs, count, sources) if count > 1 else ((job, job.run()) for job in jobs)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def _follow(
    outcomes: Iterator[tuple[Job, Outcome]], cells: dict[Path, Cell], metric: str | None, warned: set[str]
) -> dict[str, str]:
    """Tell of each cell as it ends. Gives the errors by label."""
    failures = {}
    for done, (job, outcome) in enumerate(outcomes, start=1):
        label = cells[job.path].label
        if outcome.error is None:
            run = Run(job.path)
            name = metric if metric in run.metrics else run.headline
            forms = [f"{WITHIN_SITE}{name}", *([f"row_{name}"] if run.is_personalised else [])]
            name = next((form for form in forms if run.metrics.get(form) is not None), name)  # as the table has it
            metric = f"{name} {wording.number(run.metrics[name])}" if name else "finished"
            logger.info("%d/%d  %s: %s", done, len(cells), label, metric)
        else:
            failures[label] = outcome.error
            logger.warning("%d/%d  %s failed: %s", done, len(cells), label, outcome.error)
        for warning in [warning for warning in outcome.warnings if warning not in warned][:_WARNINGS_PER_CELL]:
            logger.warning("  %s", warning)
        warned.update(outcome.warnings)
    return failures
