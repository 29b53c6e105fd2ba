"""Sending each cell to where it runs: this process, a pool of processes, or a Ray cluster."""

import logging
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any, Literal

from fedsim.common.cores import cores
from fedsim.comparison.job import Job, Outcome
from fedsim.comparison.on_ray import run_on_ray
from fedsim.comparison.pool import Pool
from fedsim.data.sources import Sources
from fedsim.scenario.schema import RuntimeSettings

logger = logging.getLogger("fedsim")

_WARNINGS_PER_CELL = 3


class Dispatcher:
    def __init__(self, sources: Sources, workers: int | Literal["auto"]) -> None:
        self._pool, self._workers = Pool(sources), workers
        self._said: set[str] = set()

    def outcomes(self, jobs: list[tuple[Job, RuntimeSettings | None]], threads: int) -> Generator[tuple[Job, Outcome]]:
        """The jobs that run here, each with up to `threads`, and then those that come with a cluster's settings."""
        yield from self._here([job for job, runtime in jobs if not runtime], threads)
        clusters: dict[tuple[str | None, str], list[tuple[Job, RuntimeSettings]]] = {}
        for job, runtime in jobs:
            if runtime:
                clusters.setdefault((runtime.address, runtime.device), []).append((job, runtime))
        for group in clusters.values():
            widest = max((runtime for _, runtime in group), key=lambda runtime: int(runtime.threads))
            yield from run_on_ray([job for job, _ in group], widest, self._workers)

    def warn_once(self, warnings: Iterable[str]) -> None:
        for warning in self._new(warnings):
            logger.warning("%s", warning)

    def warn_of(self, outcome: Outcome) -> None:
        for warning in self._new(outcome.warnings)[:_WARNINGS_PER_CELL]:
            logger.warning("  %s", warning)

    def close(self) -> None:
        self._pool.close()

    def _new(self, messages: Iterable[str]) -> list[str]:
        """Many cells have the same to say."""
        new = [message for message in dict.fromkeys(messages) if message not in self._said]
        self._said.update(new)
        return new

    def _here(self, jobs: list[Job], threads: int) -> Generator[tuple[Job, Outcome]]:
        # A cell keeps the threads that it would have alone, because they can change its hash. Its workers cannot.
        count = min(max(cores() // threads, 1) if self._workers == "auto" else self._workers, len(jobs))
        if count > 1 and not _is_plain([[list(job.callbacks), job.document.values] for job in jobs]):
            reason = "Running one at a time, because the scenario holds Python objects. Name them to run in parallel."
            if self._new([reason]):
                logger.info(reason)
            count = 1
        if count > 1:
            yield from self._pool.run([replace(job, autos={"workers": 1}) for job in jobs], count)
        else:
            yield from ((job, job.run()) for job in jobs)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)
