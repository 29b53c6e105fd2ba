"""Which rows a client sees at each step, and how its images are varied."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.data.federated import ClientData, Rows
from fedsim.data.indices import Indices
from fedsim.scenario.train import TrainSettings

NO_ROW = -1
_SHORT = 256
_GATHERED_BYTES = 256 * 1024
_split_copies: Any = torch.split_with_sizes_copy  # torch's stub says that it returns nothing


def count_steps(rows: int, settings: TrainSettings) -> int:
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
    """The given rows as (steps, batch size), shuffled for each epoch. `NO_ROW` fills up the short batches."""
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
    """A random whole number for each place of a plan, which `vary` reads its crop and its flip from."""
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
    """`size` of the training rows at `indices`, with replacement, or all of those. Only the rows drawn are gathered."""
    pool, own = data._located()
    if size is None:
        return pool.take(own[indices])
    batch = pool.take(own[indices[rng.integers(len(indices), size=size)]])
    return vary(batch, rng.integers(2**31, size=size), data.augment) if data.augment else batch


def batches(data: ClientData, settings: TrainSettings) -> Iterator[Rows]:
    """Those of one round, in order."""
    plan = plan_batches(np.arange(len(data.train)), data, settings)
    variations = plan_variations(plan, data) if data.augment else plan
    for batch, numbers in zip(gathered(data.train, plan), variations, strict=True):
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
