"""A site in boosted trees: it follows the splits with its own rows, and sends histograms."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim import ClientData, InputError, Parts, Reply, Weights
from fedsim.clients.statistics.base import STEP, SUMS, Floats, Summing, SummingClient, Sums
from fedsim.clients.trees import losses
from fedsim.clients.trees.columns import Binning, Integers, category_entries, category_starts
from fedsim.clients.trees.ensemble import Ensemble
from fedsim.clients.trees.rows import BinnedRows, Progress
from fedsim.clients.trees.scoring import RunningScores

COUNTS, SPREAD, RISK_SETS, HISTOGRAMS = "counts", "spread", "risk sets", "histograms"
"""The steps."""
EVENT_TIMES = "event times"
_LARGEST_LOSS = 1e15
IN_THE_CLEAR = (
    "boosted trees need secure aggregation, because a site's own histograms have cells of a single row. "
    "Set privacy.secure_sum: true or, if the data is public, privacy.min_count: 1."
)


class TreeClient(SummingClient):
    """Its state has the `Progress` of its rows, and the last `turn`, as text, which is quicker to copy than a list.

    An instruction with a `turn` (the round, the range of outputs whose trees are growing, and the level) first brings
    that up to date, by whichever of these parts it has:

    - `start`: the margins before the first tree.
    - `splits`: the rows go one level down. With `leaves` the trees are then complete, and are added to the margins.
    - `loss`: the derivatives are worked out for a new round.
    """

    default_model = "trees"
    reply_description = (
        "counts from which the bins are made; and for each level of each tree, the sums of gradients, of Hessians and "
        "of rows in each bin"
    )
    model: Ensemble

    def setup(self) -> None:
        # These only save work. They follow from the rows and the instruction, so any worker may answer for any client.
        self._scores = RunningScores()
        self._binned: dict[tuple[str, ...], BinnedRows] = {}

    def steps(self) -> Mapping[str, Summing]:
        return {**super().steps(), COUNTS: self._counts, SPREAD: self._spread}

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        if self.floor_of_sums(data).min_count > 1:  # a site may have raised its own floor
            raise InputError(IN_THE_CLEAR)
        if "turn" not in instruction:
            return super().work(instruction, state, data)
        return self._take_turn(instruction, [state], [data])[0]

    def work_together(
        self, instructions: Sequence[Parts], states: Sequence[Parts], data: Sequence[ClientData]
    ) -> Sequence[Reply]:
        """Every client has the same instruction, so one pass over all their rows gives each one's own sums."""
        if "turn" in instructions[0] and all(state.get("turn") == states[0].get("turn") for state in states):
            return self._take_turn(instructions[0], states, data)
        return super().work_together(instructions, states, data)

    def predict(self, weights: Weights, x: Tensor) -> Tensor:
        return self.model.outputs_of(self._scores.margins(self.model, weights, x)).to(x.dtype)

    def columns_to_bin(self, data: ClientData) -> Mapping[str, Floats]:
        x, y = _inputs(data), data.train.y.numpy()
        columns = {str(index): x[:, index] for index in range(x.shape[1])}
        return columns | ({EVENT_TIMES: y[y[:, 1] > 0, 0]} if self.model.preparation.task == "survival" else {})

    def _counts(self, instruction: Parts, data: ClientData) -> Sums:
        """The rows of each category, and those of each class or the sum of a label that is a number."""
        x, y, preparation = _inputs(data), data.train.y.numpy(), self.model.preparation
        starts = category_starts(self.model.columns)
        counts = np.zeros(starts[-1])
        for index, column in enumerate(self.model.columns):
            if column.categories:
                np.add.at(counts, starts[index] + category_entries(x[:, index]), 1.0)
        sums = {"rows": len(y), "categories": counts}
        if preparation.classes:
            return sums | {"labels": np.bincount(y, minlength=len(preparation.classes))}
        return sums | {"labels": [y.sum(dtype=np.float64) if preparation.task == "regression" else 0]}

    def _spread(self, instruction: Parts, data: ClientData) -> Sums:
        return {SPREAD: (data.train.y.double() - instruction["mean"]).abs().sum()}

    def _take_turn(self, instruction: Parts, states: Sequence[Parts], data: Sequence[ClientData]) -> list[Reply]:
        turn, last_turn = instruction["turn"], json.loads(states[0].get("turn", "null"))
        if last_turn is None:
            for state, own in zip(states, data, strict=True):
                state["progress"] = torch.zeros(3, self.model.margins, own.train_rows, dtype=torch.int64)
                Progress.within(state["progress"].numpy()).margins[:] = instruction["start"].numpy()[:, None]
        rows = self._rows_of(data, instruction["bins"])
        words = np.concatenate([state["progress"].numpy() for state in states], axis=2)
        progress, (_, first, end, _) = Progress.within(words), turn
        if last_turn != turn:  # else the server asks again, because another site was missing
            self._advance(instruction, last_turn, progress, rows)
            text = json.dumps(turn)
            for state, own_words in zip(states, torch.from_numpy(words).split(rows.sizes, dim=2), strict=True):
                state.update(progress=own_words, turn=text)
        if instruction[STEP] == RISK_SETS:
            sums = _risk_sets(instruction["times"].numpy(), progress.margins[0], rows)
        else:
            sums = rows.histograms(
                progress.nodes[first:end], progress.derivatives[first:end], instruction["slots"].numpy()
            )
        scores = self._losses(progress.margins, rows) if "scores" in instruction else [None] * len(data)
        return [
            Reply({SUMS: {instruction[STEP]: own}}, size, loss)
            for own, size, loss in zip(torch.from_numpy(sums).unbind(), rows.sizes, scores, strict=True)
        ]

    def _rows_of(self, data: Sequence[ClientData], layout: Tensor) -> BinnedRows:
        if (key := tuple(own.client for own in data)) not in self._binned:
            binning = Binning(self.model.columns, layout.numpy())
            bins, targets = [binning.of(_inputs(own)) for own in data], [own.train.y.numpy() for own in data]
            self._binned[key] = BinnedRows(bins, targets, binning.starts)
        return self._binned[key]

    def _advance(self, instruction: Parts, last_turn: Any, progress: Progress, rows: BinnedRows) -> None:
        if splits := instruction.get("splits"):
            growing, (columns, left) = slice(*last_turn[1:3]), splits["nodes"].numpy()
            rows.descend(progress.nodes[growing], columns, left, splits["right"].numpy())
            if "leaves" in instruction:
                progress.margins[growing] += instruction["leaves"].numpy().take(progress.nodes[growing])
        if "loss" in instruction:
            gradients, hessians = self._derivatives(progress.margins, instruction["loss"], rows.y)
            # Rounding to float32 leaves a number on the grid.
            progress.derivatives.real = losses.on_grid(gradients)
            progress.derivatives.imag = losses.on_grid(np.maximum(hessians, losses.GRID))
        _, first, end, level = instruction["turn"]
        if level == 0:
            progress.nodes[first:end] = np.arange(end - first)[:, None]

    def _derivatives(self, margins: Floats, loss: Any, y: NDArray[Any]) -> losses.Derivatives:
        preparation = self.model.preparation
        if preparation.task == "regression":
            return losses.squared_error(margins, y, loss["unit"])
        if preparation.task == "survival":
            return losses.cox(margins, y[:, 1], loss["baseline"].numpy()[:, _intervals(loss["times"].numpy(), y)])
        if len(margins) == 1:
            gradients, hessians = losses.logistic(margins, y == int(self.model.sign > 0))
        else:
            gradients, hessians = losses.softmax(margins, y)
        if preparation.class_weights is None:
            return gradients, hessians
        weights = np.take(preparation.class_weights, y)
        return gradients * weights, hessians * weights

    def _losses(self, margins: Floats, rows: BinnedRows) -> Sequence[float | None]:
        """Return each site's mean loss, or None where the sum would be beyond the range of secure aggregation."""
        outputs, targets = self.model.outputs_of(torch.from_numpy(margins.T)), torch.from_numpy(rows.y)
        sites = zip(outputs.split(rows.sizes), targets.split(rows.sizes), strict=True)
        each = (self.model.criterion(*own) for own in sites)
        return [float(own.mean()) if own.sum() < _LARGEST_LOSS else None for own in each]


def _inputs(data: ClientData) -> Floats:
    return data.train.x.flatten(1).double().numpy()


def _intervals(times: Floats, y: Floats) -> Integers:
    """How many of these times each row has reached."""
    return times.searchsorted(y[:, 0], "right")


def _risk_sets(times: Floats, margins: Floats, rows: BinnedRows) -> Floats:
    """For each site, the events and then the relative hazards of the rows that end in each interval."""
    sums = np.zeros((len(rows.sizes), 2, len(times) + 1))
    for index, values in enumerate([rows.y[:, 1], losses.relative_hazards(margins)]):
        np.add.at(sums[:, index], (rows.sites, _intervals(times, rows.y)), values)
    return sums
