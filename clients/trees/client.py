"""A site in boosted trees: it follows the splits with its own rows, and sends histograms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim import ClientData, InputError, Parts, Reply, Weights
from fedsim.clients.statistics.base import STEP, SUMS, Floats, Summing, SummingClient, Sums
from fedsim.clients.trees import losses
from fedsim.clients.trees.columns import Integers, bins_of, category_entries, category_starts
from fedsim.clients.trees.ensemble import Ensemble
from fedsim.clients.trees.histograms import descend, histograms
from fedsim.clients.trees.scoring import RunningScores

COUNTS, SPREAD, RISK_SETS, HISTOGRAMS = "counts", "spread", "risk sets", "histograms"
"""The steps."""
EVENT_TIMES = "event times"
IN_THE_CLEAR = (
    "boosted trees need the secure sum, because a site's own histograms have cells of a single row. "
    "Set privacy.secure_sum: true or, if the data is public, privacy.min_count: 1."
)


class TreeClient(SummingClient):
    """Its state has each row's bins, margins, derivatives and present nodes.

    An instruction with a `turn` first brings those up to date, by whichever of these parts it has:

    - `start`: the bins of every column, and the margins before the first tree.
    - `splits`: the rows go one level down.
    - `leaves`: the trees are complete, and their values are added to the margins.
    - `loss`: the derivatives are worked out for a new round.
    - `outputs`: trees begin for this range of the margins.
    """

    default_model = "trees"
    model: Ensemble

    def setup(self) -> None:
        self._scores = RunningScores()

    def steps(self) -> Mapping[str, Summing]:
        return {**super().steps(), COUNTS: self._counts, SPREAD: self._spread}

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        if self.floor_of_sums(data).min_count > 1:  # a site may have raised its own floor
            raise InputError(IN_THE_CLEAR)
        if "turn" not in instruction:
            return super().work(instruction, state, data)
        if state.get("turn") != instruction["turn"]:  # else the server asks again, because another site was missing
            self._advance(instruction, state, data)
            state["turn"] = instruction["turn"]
        if instruction[STEP] == RISK_SETS:
            sums = self._risk_sets(instruction, state, data)
        else:
            first, end = state["outputs"]
            rows = state["nodes"].numpy(), state["bins"].numpy(), state["derivatives"].numpy()[first:end]
            found = histograms(*rows, **_arrays(instruction[HISTOGRAMS]))
            sums = dict(zip(("derivatives", "rows"), found, strict=True))
        loss = self._training_loss(state, data) if instruction.get("scores") else None
        return Reply({SUMS: _tensors(sums)}, data.train_rows, loss)

    def work_together(
        self, instructions: Sequence[Parts], states: Sequence[Parts], data: Sequence[ClientData]
    ) -> Sequence[Reply]:
        """`work` draws no random numbers, so the generators need not be seeded for each client."""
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

    def _risk_sets(self, instruction: Parts, state: Parts, data: ClientData) -> Sums:
        times, (hazards,) = instruction["times"].numpy(), losses.relative_hazards(state["margins"].numpy())
        intervals, events = _follow_up(times, data)
        values = {"events": events, "hazards": hazards}
        return {name: np.bincount(intervals, own, len(times) + 1) for name, own in values.items()}

    def _advance(self, instruction: Parts, state: Parts, data: ClientData) -> None:
        if start := _arrays(instruction.get("start", {})):
            bins = bins_of(_inputs(data), self.model.columns, start["cuts"], start["category_bins"])
            state.update(_tensors({"bins": bins, "margins": start["margins"][:, None].repeat(len(bins), axis=1)}))
        if splits := _arrays(instruction.get("splits", {})):
            state["nodes"] = torch.from_numpy(descend(state["nodes"].numpy(), state["bins"].numpy(), **splits))
        if "leaves" in instruction:
            first, end = state["outputs"]
            state["margins"].numpy()[first:end] += instruction["leaves"].numpy().take(state.pop("nodes").numpy())
        if "loss" in instruction:
            derivatives = self._derivatives(state["margins"].numpy(), _arrays(instruction["loss"]), data)
            state["derivatives"] = torch.from_numpy(losses.packed(*derivatives))
        if "outputs" in instruction:
            first, end = state["outputs"] = instruction["outputs"]
            state["nodes"] = torch.from_numpy(np.arange(end - first)[:, None].repeat(data.train_rows, axis=1))

    def _derivatives(self, margins: Floats, loss: dict[str, Any], data: ClientData) -> losses.Derivatives:
        y, preparation = data.train.y.numpy(), self.model.preparation
        if preparation.task == "regression":
            return losses.squared_error(margins, y, float(loss["unit"]))
        if preparation.task == "survival":
            intervals, events = _follow_up(loss["times"], data)
            return losses.cox(margins, events, loss["baseline"][:, intervals])
        is_binary = len(margins) == 1
        first, second = (
            losses.logistic(margins, y == (self.model.sign > 0)) if is_binary else losses.softmax(margins, y)
        )
        if preparation.class_weights is None:
            return first, second
        weights = np.take(preparation.class_weights, y)
        return first * weights, second * weights

    def _training_loss(self, state: Parts, data: ClientData) -> float:
        return float(self.model.criterion(self.model.outputs_of(state["margins"].T), data.train.y).mean())


def _inputs(data: ClientData) -> Floats:
    return data.train.x.flatten(1).double().numpy()


def _follow_up(times: Floats, data: ClientData) -> tuple[Integers, Floats]:
    """How many of these times each row has reached, and whether it ends in the event."""
    y = data.train.y.double().numpy()
    return times.searchsorted(y[:, 0], "right"), y[:, 1]


def _arrays(tensors: Weights) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _tensors(arrays: Mapping[str, Any]) -> Weights:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
