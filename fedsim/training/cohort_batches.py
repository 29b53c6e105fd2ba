"""The batches of many clients, side by side for each step."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fedsim.core.client import TrainJob
from fedsim.data.federated import ClientData, Rows
from fedsim.data.indices import Indices
from fedsim.models.model import Model
from fedsim.scenario.train import TrainSettings
from fedsim.training.minibatches import NO_ROW, plan_batches, plan_variations, vary

_GATHERED_BYTES = 256 * 1024
"""Small batches are gathered for several steps at once."""


class CohortBatches:
    """Every job's batches. Those with the most come first, so the ones still training are always the first few."""

    def __init__(self, jobs: Sequence[TrainJob], settings: TrainSettings, model: Model) -> None:
        self._pool, self._augment = model.resident(self._pool_of(jobs[0].data)), jobs[0].data.augment
        planned = [(*self._plan(job, settings), job) for job in jobs]
        planned.sort(key=lambda one: (-len(one[0]), -one[2].data.train_rows))
        plans = [plan for plan, _, _ in planned]
        self.jobs = [job for _, _, job in planned]
        self.examples = [job.data.train_rows for job in self.jobs]
        width = max(plan.shape[1] for plan in plans)
        self.steps = np.array([len(plan) for plan in plans])
        self.most_rows = int(self.steps[0]) * width
        self.usual_rows = float(self.steps @ self.steps / self.steps.sum()) * width
        """Of the client that the average step belongs to."""
        self._starts = np.cumsum(self.steps) - self.steps
        plan = self._joined(plans, width)
        real = plan != NO_ROW
        self._counts: Indices = real.sum(axis=1)
        self._scale = real / self._divisors(settings)[:, None]
        # Padding is a real row of the same batch at weight zero, so that it is as finite as the batch is.
        self._rows = np.where(real, plan, plan[:, :1].clip(min=0))
        if self._augment:
            self._variations = self._joined([variations for _, variations, _ in planned], width)

    def _pool_of(self, data: ClientData) -> Rows:
        return data._located()[0]

    def _plan(self, job: TrainJob, settings: TrainSettings) -> tuple[Indices, Indices]:
        """The job's rows of the pool as (steps, batch size), and their variations if it has any."""
        plan = plan_batches(job.data._located()[1], job.data, settings, job.steps)
        return plan, plan_variations(plan, job.data) if self._augment else plan

    def _divisors(self, settings: TrainSettings) -> Indices:
        """For each batch, what the sum over its rows is divided by."""
        return self._counts

    def __iter__(self) -> Iterator[tuple[Rows, Tensor]]:
        """Each step's batch as (clients, rows, ...), and each row's share of its client's batch; 0 for padding.

        A batch lasts until the next is asked for, because they share memory that then stays in the cache.
        """
        memory = torch.empty(0, dtype=self._pool.held.x.dtype) if self._pool.held.y.is_cpu else None
        for lines, width in self._runs:
            taken = self._pool.take(self._rows[lines, :width], memory)
            if self._augment:
                taken = vary(taken, self._variations[lines, :width], self._augment)
            yield from zip(map(Rows, taken.x, taken.y), torch.from_numpy(self._scale[lines, :width]), strict=True)

    def sample(self) -> Rows:
        """The first job's first batch."""
        taken = self._pool.take(self._rows[0, : self._counts[0] or 1])
        return Rows(taken.x, taken.y)

    def mean_losses(self, losses: Sequence[Tensor]) -> list[float]:
        """Each job's mean over the rows that it saw, from every step's loss of each row."""
        values, start = torch.cat([each.flatten() for each in losses]).cpu().double().numpy(), 0
        sums = np.empty(len(self._rows))
        for lines, width in self._runs:
            is_real = self._scale[lines, :width] > 0
            sums[lines] = np.sum(values[start : start + is_real.size].reshape(is_real.shape), axis=2, where=is_real)
            start += is_real.size
        means: list[float] = (
            np.add.reduceat(sums, self._starts) / np.add.reduceat(self._counts, self._starts)
        ).tolist()
        return means

    @cached_property
    def _runs(self) -> list[tuple[Indices, int]]:
        """Steps in a row whose batches have one shape: their lines of the plan as (steps, clients), and their width."""
        places = np.arange(len(self._rows)) - self._starts.repeat(self.steps)
        clients, widths = np.bincount(places), np.ones(self.steps[0], np.int64)
        np.maximum.at(widths, places, self._counts)
        ends = [*(np.flatnonzero(np.diff(clients) | np.diff(widths)) + 1).tolist(), len(widths)]
        x, runs = self._pool.held.x, []
        row_bytes = math.prod(x.shape[1:]) * x.dtype.itemsize if self._pool.held is self._pool else _GATHERED_BYTES
        for first, end in pairwise([0, *ends]):
            starts, width = self._starts[: clients[first]], int(widths[first])
            most = max(_GATHERED_BYTES // max(row_bytes * len(starts) * width, 1), 1)
            runs += [(starts + np.arange(at, min(at + most, end))[:, None], width) for at in range(first, end, most)]
        return runs

    def _joined(self, plans: list[Indices], width: int) -> Indices:
        if all(plan.shape[1] == width for plan in plans):
            return np.concatenate(plans)
        joined = np.full((self.steps.sum(), width), NO_ROW)
        for start, plan in zip(self._starts.tolist(), plans, strict=True):
            joined[start : start + len(plan), : plan.shape[1]] = plan
        return joined
