"""Which rows a client sees at each step, alone or in a cohort, and how its images are augmented."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.client import TrainJob
from fedsim.data.federated import ClientData, Rows
from fedsim.data.indices import Indices
from fedsim.models.model import Model
from fedsim.scenario.train import TrainSettings

NO_ROW = -1
"""The index that pads a short batch in the result of `plan_batches`."""
_SHORT = 256
_GATHERED_BYTES = 256 * 1024
_split_copies: Any = torch.split_with_sizes_copy  # torch's stub says that it returns nothing


def count_steps(rows: int, settings: TrainSettings) -> int:
    """Count the optimiser steps that a client takes in one round.

    Args:
        rows: The client's number of training rows.
        settings: The scenario's `train` block.

    Returns:
        `settings.steps` if it is set, or else the number of batches in `settings.epochs` epochs.

    Examples:
        >>> from fedsim import TrainSettings
        >>> from fedsim.toolkit.training import count_steps
        >>> count_steps(25, TrainSettings(batch_size=10, epochs=2))
        6
    """
    return settings.steps or settings.epochs * _per_epoch(rows, settings)


def rows_in_steps(steps: int, rows: int, settings: TrainSettings) -> int:
    """How many rows the first `steps` batches hold. The last batch of an epoch may be short."""
    epochs, rest = divmod(steps, _per_epoch(rows, settings))
    return epochs * rows + rest * settings.batch_rows(rows)


def steps_in_rows(seen: float, rows: int, settings: TrainSettings) -> int:
    """The most steps whose batches hold no more than `seen` rows."""
    epochs, rest = divmod(int(seen), rows)
    return epochs * _per_epoch(rows, settings) + rest // settings.batch_rows(rows)


def _per_epoch(rows: int, settings: TrainSettings) -> int:
    return -(-rows // settings.batch_rows(rows))


def plan_batches(rows: Indices, data: ClientData, settings: TrainSettings, steps: int | None = None) -> Indices:
    """Arrange row indices into a round's batches, shuffled again for each epoch.

    Args:
        rows: The indices to arrange.
        data: The client's data, whose seeded generator does the shuffling.
        settings: The scenario's `train` block.
        steps: The number of batches. By default the settings decide.

    Returns:
        An array of shape (steps, batch size). Short batches are padded with `NO_ROW`.
    """
    size = settings.batch_rows(len(rows))
    per_epoch = -(-len(rows) // size)
    steps = steps or settings.steps or settings.epochs * per_epoch
    plan = np.empty((-(-steps // per_epoch), per_epoch * size), np.int64)
    plan[:, len(rows) :] = NO_ROW
    rng = data.rng("shuffle")
    for epoch in range(len(plan)):
        # Shuffling an array hands the interpreter to another thread, which costs more than a short list does.
        order = rows.tolist() if len(rows) <= _SHORT else rows.copy()
        rng.shuffle(order)
        plan[epoch, : len(rows)] = order
    return plan.reshape(-1, size)[:steps]


def plan_variations(plan: Indices, data: ClientData) -> Indices:
    """Draw an integer for each entry of a plan, from which `vary` takes that row's crop and flip."""
    return data.rng("augment").integers(2**31, size=plan.shape)


def vary(batch: Rows, numbers: Indices, augment: tuple[str, ...]) -> Rows:
    """Shift each image by up to an eighth of its size, filling with zeros, and mirror half of them."""
    *_, channels, height, width = batch.x.shape
    images, draws = (
        batch.x.reshape(-1, channels, height, width),
        torch.from_numpy(numbers).reshape(-1, 1).to(batch.y.device),
    )
    is_mirrored, draws = (draws % 2 == 1) & ("flip" in augment), draws // 2
    margin = max(min(height, width) // 8, 1) if "crop" in augment else 0
    top, left = draws % (2 * margin + 1), draws // (2 * margin + 1) % (2 * margin + 1)
    counting = partial(torch.arange, device=draws.device)
    across = counting(width)
    lines, columns = top + counting(height), left + torch.where(is_mirrored, across.flip(0), across)
    padded: Tensor = torch.nn.functional.pad(images, (margin,) * 4)
    cropped = padded[counting(len(images))[:, None, None], :, lines[:, :, None], columns[:, None, :]]
    return Rows(cropped.permute(0, 3, 1, 2).contiguous().view(batch.x.shape), batch.y)


def draw_rows(data: ClientData, indices: Indices, size: int | None, rng: np.random.Generator) -> Rows:
    """Draw a batch with replacement from some of a client's training rows.

    Only the rows that are drawn are read. Drawn images are augmented if the scenario sets `data.augment`.

    Args:
        data: The client's data.
        indices: The training rows to draw from.
        size: The batch size. None returns all the rows at `indices`, without augmentation.
        rng: The generator to draw with.

    Returns:
        The batch.
    """
    pool, own = data._located()
    if size is None:
        return pool.take(own[indices])
    batch = pool.take(own[indices[rng.integers(len(indices), size=size)]])
    return vary(batch, rng.integers(2**31, size=size), data.augment) if data.augment else batch


def batches(data: ClientData, settings: TrainSettings) -> Iterator[Rows]:
    """Yield a client's training batches for one round, as fedsim's own training loop sees them.

    The rows are shuffled for each epoch, and augmented if the scenario says so. The order depends only on the seed, the
    client and the round.

    Args:
        data: The client's data.
        settings: The scenario's `train` block, which a client has as `self.train`.

    Yields:
        Each batch, with inputs `x` and targets `y`. The last batch of an epoch may be short.

    Examples:
        >>> import fedsim
        >>> class Counting(fedsim.Client):
        ...     def work(self, instruction, state, data):
        ...         seen = sum(len(batch) for batch in fedsim.batches(data, self.train))
        ...         return fedsim.Reply({"seen": seen}, len(data.train))
    """
    pool, own = data._train_source()
    plan = plan_batches(own, data, settings)
    variations = plan_variations(plan, data) if data.augment else plan
    for batch, numbers in zip(gathered(pool, plan), variations, strict=True):
        yield replace(batch, x=vary(batch, numbers[: len(batch)], data.augment).x) if data.augment else batch


def gathered(rows: Rows, plan: Indices) -> Iterator[Rows]:
    """The batches of a plan. Small ones are gathered together, since torch's calls cost more than their rows do."""
    is_plain = type(rows) is Rows and rows.written is None and rows.y.is_cpu
    at_once = _GATHERED_BYTES * len(rows) // max((rows.x.nbytes + rows.y.nbytes) * plan.shape[1], 1) if is_plain else 0
    if at_once < 2:
        yield from (rows.take(step[step != NO_ROW]) for step in plan)
        return
    for start in range(0, len(plan), at_once):
        is_row = (steps := plan[start : start + at_once]) != NO_ROW
        taken, sizes = rows.take(steps[is_row]), is_row.sum(axis=1).tolist()
        # Copies, since a matrix product's last digits depend on where its rows start in memory.
        yield from map(Rows, _split_copies(taken.x, sizes), _split_copies(taken.y, sizes))


class CohortBatches:
    """Every job's batches. Jobs with more steps come first, so the ones still training are always a prefix."""

    def __init__(self, jobs: Sequence[TrainJob], settings: TrainSettings, model: Model) -> None:
        self._pool, self._augment = model.resident(self._pool_of(jobs[0].data)), jobs[0].data.augment
        planned = [(*self._plan(job, settings), job) for job in jobs]
        planned.sort(key=lambda one: (-len(one[0]), -one[2].data.train_rows))
        plans = [plan for plan, _, _ in planned]
        self.jobs = [job for _, _, job in planned]
        self.examples = [job.data.train_rows for job in self.jobs]
        width = self._padded_width(max(plan.shape[1] for plan in plans))
        self.steps = np.array([len(plan) for plan in plans])
        self.most_rows = int(self.steps[0]) * width
        self.usual_rows = float(self.steps @ self.steps / self.steps.sum()) * width
        """The rows in a round of the client that an average step belongs to."""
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

    def _padded_width(self, rows: int) -> int:
        """The width of a step whose largest batch has this many rows."""
        return rows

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

    def inputs_of_each(self) -> Iterator[Tensor] | None:
        """Each job's inputs for all its steps, padded as in the batches. None where a second reading could differ."""
        if self._augment or self._pool.held is not self._pool:
            return None
        widths = np.concatenate([np.full(len(lines), width) for lines, width in self._runs])
        is_read = np.arange(self._rows.shape[1]) < widths[:, None]
        plans = (self._rows[start : start + steps] for start, steps in zip(self._starts, self.steps, strict=True))
        return (self._pool.x.index_select(0, torch.from_numpy(plan[is_read[: len(plan)]])) for plan in plans)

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
        """Runs of steps whose batches have the same shape: their plan lines as (steps, clients), and their width."""
        positions = np.arange(len(self._rows)) - self._starts.repeat(self.steps)
        clients, widths = np.bincount(positions), np.ones(self.steps[0], np.int64)
        np.maximum.at(widths, positions, self._counts)
        widths = np.array(list(map(self._padded_width, widths.tolist())))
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
