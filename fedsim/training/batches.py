"""Which rows a client sees at each step, and how its images are varied."""

import numpy as np
import torch
from torch import Tensor

from fedsim.data.rows import ClientData, Indices, Rows
from fedsim.parts import Parts
from fedsim.scenario.schema import TrainSettings

PADDING = -1
_SHORT = 256

STEPS, EPOCHS = "local-steps", "local-epochs"
"""Parts of an instruction that replace the scenario's own amount of training."""


def count_steps(rows: int, settings: TrainSettings) -> int:
    return settings.steps or settings.epochs * _per_epoch(rows, settings)


def steps_asked(instruction: Parts, data: ClientData, settings: TrainSettings) -> int | None:
    if EPOCHS in instruction and STEPS not in instruction:
        return int(instruction[EPOCHS]) * _per_epoch(len(data._located()[1]), settings)
    return instruction.get(STEPS)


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
    """The given rows as (steps, batch size), shuffled for each epoch. `PADDING` fills up the short batches."""
    size = settings.batch_rows(len(rows))
    per_epoch = -(-len(rows) // size)
    steps = steps or settings.steps or settings.epochs * per_epoch
    plan = np.empty((-(-steps // per_epoch), per_epoch * size), np.int64)
    plan[:, len(rows) :] = PADDING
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
    images, draws = batch.x.reshape(-1, channels, height, width), torch.from_numpy(numbers).reshape(-1, 1)
    is_mirrored, draws = (draws % 2 == 1) & ("flip" in augment), draws // 2
    margin = max(min(height, width) // 8, 1) if "crop" in augment else 0
    top, left = draws % (2 * margin + 1), draws // (2 * margin + 1) % (2 * margin + 1)
    across = torch.arange(width)
    lines, columns = top + torch.arange(height), left + torch.where(is_mirrored, across.flip(0), across)
    padded: Tensor = torch.nn.functional.pad(images, (margin,) * 4)
    cropped = padded[torch.arange(len(images))[:, None, None], :, lines[:, :, None], columns[:, None, :]]
    return Rows(cropped.permute(0, 3, 1, 2).contiguous().view(batch.x.shape), batch.y)
