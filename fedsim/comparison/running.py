"""A comparison from start to end: check every cell, run those that are not finished, and write the results."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from filelock import FileLock

from fedsim.common.errors import InputError, RunError, brief, held_warnings
from fedsim.common.files import write_atomically
from fedsim.comparison import result, resuming
from fedsim.comparison.design import DESIGN, Cell, holds_comparison
from fedsim.comparison.dispatch import Dispatcher
from fedsim.comparison.expansion import Expansion, expand, scenario_text
from fedsim.comparison.job import Job, Outcome
from fedsim.comparison.result import Comparison
from fedsim.comparison.search import Search, Step, require_optuna, run_searches
from fedsim.comparison.survey import Survey, survey_cells, with_rounds
from fedsim.data.sources import sharing_sources
from fedsim.engine.build import build_federation
from fedsim.engine.observer import Callbacks, build_callbacks
from fedsim.engine.trial import try_training
from fedsim.report import wording
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.ray.cluster import require_answer
from fedsim.scenario.document import Document
from fedsim.store.folder import CHECKPOINT, SCENARIO, holds_bytes, latest_folder, new_folder
from fedsim.store.moving import relocated
from fedsim.store.result import Run
from fedsim.tasks.within_sites import WITHIN_SITE

logger = logging.getLogger("fedsim")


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
    if expansion.spaces:
        _check_search(shard)
    with sharing_sources() as sources, closing(Dispatcher(sources, expansion.settings.workers)) as dispatcher:
        runner = _Runner(document, path, resume, redo, callbacks, dispatcher)
        if expansion.spaces:
            expansion = runner.search(expansion)
        failures = runner.run(expansion, _share_of(expansion.design.cells, shard, out))
    with _writing(runner.path):
        comparison = Comparison(runner.path, failures)
        comparison.write(report)
    return comparison


@dataclass
class _Runner:
    document: Document
    _path: Path | None
    resume: bool
    redo: bool
    callbacks: Callbacks
    dispatcher: Dispatcher

    @property
    def path(self) -> Path:
        """A new folder is made only when it is first needed, so that bad input leaves none behind."""
        self._path = self._path or new_folder(self.document.name)
        return self._path

    def run(self, expansion: Expansion, own: list[Cell]) -> dict[str, str]:
        """Run those of `own` that are not finished. Gives the errors by label."""
        survey = self._survey(expansion, own)
        self._begin(with_rounds(expansion, survey), survey)
        waiting = {self.path / cell.folder: cell for cell in own if cell.folder not in survey.finished}
        done = f", of which {len(own) - len(waiting)} are finished" if survey.finished else ""
        count = len(own) if len(own) == len(expansion.documents) else f"{len(own)} of {len(expansion.documents)}"
        logger.info("Writing %s: %s runs%s", self.path, count, done)
        clusters = survey.clusters(expansion)
        jobs = [
            (Job(expansion.documents[cell.folder], folder, self.callbacks, {}), clusters.get(cell.variant))
            for folder, cell in waiting.items()
        ]
        with self._resumable(), closing(self.dispatcher.outcomes(jobs, survey.threads)) as outcomes:
            return _follow(outcomes, waiting, expansion.design.metric, self.dispatcher)

    def search(self, expansion: Expansion) -> Expansion:
        """Search the arms' spaces. In what it returns, each arm's probes have given way to its chosen point."""
        survey = self._survey(expansion, [cell for cell in expansion.design.cells if cell.arm not in expansion.spaces])
        expansion = with_rounds(expansion, survey)
        if not holds_comparison(self.path):  # a stored one keeps its cells until the search has chosen others
            self._begin(expansion, survey)
        self.resume = True
        logger.info(
            "Writing %s: a search with the budget of %d runs an arm", self.path, expansion.settings.search.budget
        )
        searches: dict[tuple[str, str], Search] = {}
        for cell in expansion.design.cells:
            if cell.arm in expansion.spaces and _line_of(cell) not in searches:
                is_finished = partial(self._is_finished, expansion)
                searches[_line_of(cell)] = Search(expansion, cell, self.path, is_finished, survey.has_personalised_arm)
        clusters = {line: survey.on_ray.get(search.probe.folder) for line, search in searches.items()}

        def train(steps: list[Step]) -> list[Outcome]:
            jobs = [
                (Job(step.document, self.path / step.cell.folder, self.callbacks, {}, step.pause_within), cluster)
                for step in steps
                for cluster in [clusters[_line_of(step.cell)]]
            ]
            with closing(self.dispatcher.outcomes(jobs, survey.threads)) as outcomes:
                ended = {job.path: outcome for job, outcome in outcomes}
            for outcome in ended.values():
                self.dispatcher.warn_of(outcome)
            return [ended[job.path] for job, _ in jobs]

        with self._resumable():
            run_searches(list(searches.values()), train)
        return resuming.with_stored_names(_with_chosen_points(expansion, searches), self.path)

    def _is_finished(self, expansion: Expansion, step: Step) -> bool:
        design, documents = replace(expansion.design, cells=[step.cell]), {step.cell.folder: step.document}
        survey = self._survey(replace(expansion, design=design, documents=documents), [step.cell])
        self._set_aside(survey)
        return bool(survey.finished)

    def _survey(self, expansion: Expansion, own: list[Cell]) -> Survey:
        survey = survey_cells(expansion, own, self._path, self.resume)
        self.dispatcher.warn_once(survey.warnings)
        if survey.changed and not self.redo:
            raise resuming.offer_to_redo(self.path, survey.changed)
        with self.document.locating():
            for address in {runtime.address for runtime in survey.on_ray.values()}:
                require_answer(address)
        return survey

    def _begin(self, expansion: Expansion, survey: Survey) -> None:
        path, scenario = self.path, scenario_text(self.document, expansion, survey.resolved).encode()
        with _writing(path):
            if not self.resume and (path / SCENARIO).is_file() and (path / SCENARIO).read_bytes() != scenario:
                raise InputError(
                    f"{path}: its {DESIGN} is for another scenario. Give every shard the same one, or add --resume to "
                    "extend it."
                )
            expansion.design.write(path)
            write_atomically(path / SCENARIO, scenario)
        self._set_aside(survey)

    def _set_aside(self, survey: Survey) -> None:
        for cell, _ in survey.changed:
            with _writing(self.path):
                resuming.set_aside(self.path, cell)
            logger.info("%s starts again. Its earlier results are in %s.", cell.label, self.path / resuming.REPLACED)

    @contextmanager
    def _resumable(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"{self.path} keeps what is done; --resume continues from there.")
            raise


def _line_of(cell: Cell) -> tuple[str, str]:
    return cell.arm, json.dumps(cell.condition)


def _with_chosen_points(expansion: Expansion, searches: dict[tuple[str, str], Search]) -> Expansion:
    cells = []
    for cell in expansion.design.cells:
        if (search := searches.get(_line_of(cell))) is None:
            cells.append((cell, expansion.documents[cell.folder]))
        elif cell.point == search.probe.point:
            cells.append(expansion.at(cell, search.chosen))
    attempts = [attempt for search in searches.values() for attempt in search.attempts]
    budget, documents = expansion.settings.search.budget, {cell.folder: document for cell, document in cells}
    design = replace(expansion.design, cells=[cell for cell, _ in cells], budget=budget, attempts=attempts)
    return replace(expansion, design=design, documents=documents)


def _check_search(shard: str | None = None) -> None:
    require_optuna()
    if shard is not None:
        raise InputError("--shard: each trial of a search depends on the earlier ones. Run the search as one job.")


def check_comparison(document: Document) -> tuple[Federation, list[str]]:
    """Build every arm and try a step of it. Gives the first cell, and what there is to say of the whole."""
    expansion = expand(document)
    cells, settings = expansion.design.cells, expansion.settings
    what = f"the first of {len(cells):,} runs"
    if expansion.spaces:
        _check_search()
        what = f"one end of a search with the budget of {settings.search.budget} runs an arm"
    with sharing_sources():
        survey = survey_cells(expansion, [], None, resume=False, trial=try_training)
        for warning in dict.fromkeys(survey.warnings):
            logger.warning("%s", warning)
        with held_warnings():
            first = build_federation(expansion.documents[cells[0].folder])
    arms = wording.one_line(", ".join(settings.arms), 2000)
    notes = [f"The arm {arm} exports nothing, because {reason}." for arm, reason in survey.unsavable.items()]
    notes += expansion.design.notes
    return first, [f"This is {what}. Every arm is valid: {arms}.", *notes]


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


def _follow(
    outcomes: Iterator[tuple[Job, Outcome]], cells: dict[Path, Cell], metric: str | None, dispatcher: Dispatcher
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
            ending = f"{name} {wording.number(run.metrics[name])}" if name else "finished"
            logger.info("%d/%d  %s: %s", done, len(cells), label, ending)
        else:
            failures[label] = outcome.error
            logger.warning("%d/%d  %s failed: %s", done, len(cells), label, outcome.error)
        dispatcher.warn_of(outcome)
    return failures
