"""Gradient-boosted trees from the sites' summed histograms."""

import logging
import math
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from fedsim import Exhibit, InputError, Note, Parts, Round, SettingError, Step, Steps, Updates, Weights
from fedsim.clients.statistics.base import Floats
from fedsim.clients.trees.client import COUNTS, EVENT_TIMES, HISTOGRAMS, IN_THE_CLEAR, RISK_SETS, SPREAD
from fedsim.clients.trees.columns import MOST_BINS, category_starts
from fedsim.clients.trees.ensemble import NEVER, Ensemble
from fedsim.clients.trees.losses import baseline_hazards, on_grid
from fedsim.strategies.statistics.base import PooledStatistic
from fedsim.strategies.statistics.bins import shared_bins
from fedsim.strategies.trees.growing import GrowingTrees
from fedsim.strategies.trees.importances import importance_chart, importance_table
from fedsim.strategies.trees.splits import HESSIAN, ROWS, Cells, SplitRule
from fedsim.strategies.trees.xgboost_file import xgboost_json

logger = logging.getLogger("fedsim")

MODEL_FILE, IMPORTANCES = "model.json", "importances.csv"
_TASKS = "classification", "regression", "survival"
_CELLS_IN_A_REPLY = 2**20
"""The trees of several classes grow in the same requests, as many as keep a reply under this size."""
_MOST_TIMES = 1000
_LARGEST = float(np.finfo(np.float32).max)


class BoostedTrees(PooledStatistic):
    """Newton boosting on histograms, as in XGBoost (Chen and Guestrin 2016, arXiv:1603.02754).

    A round adds one tree, or one for each of three or more classes. Each level of it is one sum over the sites.
    """

    client = "trees"
    outputs = MODEL_FILE, IMPORTANCES
    most_rounds = 500
    not_checkpointed = ("_*",)

    def __init__(
        self,
        depth: Annotated[int, Field(ge=1, le=12, description="The most splits from a tree's root to a leaf.")] = 6,
        learning_rate: Annotated[float, Field(gt=0, le=1, description="What each leaf's value is scaled by.")] = 0.1,
        min_leaf: Annotated[
            int, Field(ge=1, description="The fewest training rows of a leaf. `privacy.min_count` may raise it.")
        ] = 20,
        l2: Annotated[float, Field(ge=0, description="The ridge penalty on a leaf's value.")] = 1.0,
        bins: Annotated[int, Field(ge=2, le=MOST_BINS, description="The most bins of a column.")] = MOST_BINS,
    ) -> None:
        self.depth, self.learning_rate, self.min_leaf, self.l2, self.bins = depth, learning_rate, min_leaf, l2, bins
        self.survey: dict[str, Any] = {}
        """What the first round finds out before its trees."""
        self.untold: Parts = {}
        """What the sites must do to their rows before their next sums. It travels with the next request."""

    def defaults(self) -> dict[str, Any]:
        # A level's few small torch calls gain nothing from threads, which then spin beside numpy's work.
        return super().defaults() | {"evaluate.every": 5, "runtime.threads": 1}

    def setup(self, round: Round) -> None:
        if not isinstance(model := round.model, Ensemble):
            raise SettingError("model", "boosted-trees grows its own model. Remove it.")
        preparation = model.preparation
        if preparation.task not in _TASKS or preparation.targets or preparation.form:
            raise SettingError(
                "data.task",
                "boosted-trees predicts one class, one number or the time to an event. Name one data.label.",
            )
        if preparation.follow_up and preparation.follow_up.intervals:
            raise SettingError("data.intervals", "boosted-trees fits the Cox loss, which needs none. Remove it.")
        if preparation.features:
            super().setup(round)
        if round.sees_each_site and round.floor.min_count > 1:
            raise SettingError("privacy.secure_sum", IN_THE_CLEAR)
        self._model, self._rule = model, SplitRule(max(self.min_leaf, round.floor.min_count), self.l2)

    def steps(self, round: Round) -> Steps:
        model, untold = self._model, self.untold
        added: list[Weights] = []
        if not self.survey:
            self.survey = yield from self._take_survey(round.floor.min_count)
            untold = {"start": {name: self.survey[name] for name in ("cuts", "category_bins", "margins")}}
            # The first set is empty, for the nodes that test no category.
            added = [{"category_bins": self.survey["category_bins"], "sets": torch.zeros(model.set_size)}]

        untold, loss = untold | {"scores": True}, {"unit": self.survey["unit"]}
        if (times := self.survey.get("times")) is not None:
            instruction = untold | {"turn": [round.number], "times": times}
            totals = yield from self.total(
                RISK_SETS, instruction, dict.fromkeys(("events", "hazards"), (len(times) + 1,))
            )
            untold, loss = {}, {"times": times, "baseline": torch.from_numpy(baseline_hazards(**totals))}
        untold |= {"loss": loss}

        cells = Cells(self.survey["sizes"], np.array([each.categories is not None for each in model.columns]))
        together = max(_CELLS_IN_A_REPLY // (len(cells.bin) << max(self.depth - 2, 0)), 1)
        splits, roots = np.zeros(self.depth, np.int64), list[int]()
        for first in range(0, model.margins, together):
            count = min(together, model.margins - first)
            trees, untold = GrowingTrees(count, cells, self._rule), untold | {"outputs": [first, first + count]}
            for level in range(self.depth):
                instruction = untold | {"turn": [round.number, first, level], HISTOGRAMS: trees.request()}
                shape = len(trees.asked), len(cells.bin)
                totals = yield from self.total(HISTOGRAMS, instruction, {"derivatives": (*shape, 2), "rows": shape})
                made, routes = trees.split(np.concatenate([totals["derivatives"].transpose(2, 0, 1), [totals["rows"]]]))
                splits[level], untold = splits[level] + made, {"splits": routes}
                if not len(trees.asked):
                    break
            # The first trees also hold the starting margins, so the model is nothing but trees.
            start = self.survey["margins"].numpy()[first + trees.tree] * (round.number == 1)
            values = (start + self._values(trees)).astype(np.float32)
            untold["leaves"] = torch.from_numpy(values - start)
            nodes, sets = (sum(len(own.get(name, ())) for own in (round.weights, *added)) for name in ("left", "sets"))
            roots += range(nodes, nodes + count)
            added.append(self._as_weights(trees, cells, values, nodes, sets))
        self.untold = untold
        added.append({"roots": torch.tensor([roots]), "splits": torch.from_numpy(splits)[None]})
        names = dict.fromkeys(name for own in added for name in own)
        return {name: torch.cat([own[name] for own in added if name in own]) for name in names}

    def _values(self, trees: GrowingTrees) -> Floats:
        return on_grid(self.learning_rate * self._rule.leaf_values(trees.sums)) * float(self.survey["unit"])

    def _as_weights(self, trees: GrowingTrees, cells: Cells, values: Any, nodes: int, sets: int) -> Weights:
        """As the ensemble holds them, after so many earlier nodes and entries of sets."""
        size, is_split = self._model.set_size, trees.gain > 0
        has_set = is_split & cells.is_categorical[trees.column]
        cuts = np.pad(self.survey["cuts"].numpy(), ((0, 0), (1, 0)), constant_values=-NEVER).clip(max=NEVER)
        bins_on_the_left = cells.sizes[trees.column] - 1 - trees.right[:, 1:].sum(axis=1)
        members = np.zeros((has_set.sum(), size), bool)
        members[:, : trees.right.shape[1]] = trees.right[has_set, :size]
        arrays = {
            "left": nodes + trees.left,
            "input": trees.column + len(cells.sizes) * trees.right[:, 0],
            "threshold": np.where(is_split & ~has_set, cuts[trees.column, bins_on_the_left], np.float32(NEVER)),
            "set": has_set * (sets + size * (has_set.cumsum() - 1)),
            "sets": members.ravel(),
            "value": values,
            "gain": np.minimum(trees.gain * float(self.survey["unit"]) ** 2, _LARGEST),
            "cover": trees.sums[HESSIAN],
            "rows": trees.sums[ROWS],
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _take_survey(self, min_count: int) -> Generator[Step, Updates, dict[str, Any]]:
        """The bins, and the margins before the first tree. No count is kept."""
        columns, preparation = self._model.columns, self._model.preparation
        starts = category_starts(columns)
        shapes = {"rows": (), "categories": (starts[-1],), "labels": (len(preparation.classes) or 1,)}
        counts = yield from self.total(COUNTS, {}, shapes)
        self._check_rows(int(counts["rows"]), min_count)

        numeric = [str(index) for index, column in enumerate(columns) if column.categories is None]
        found = yield from shared_bins(self, numeric, self.bins, min_count)
        cuts, category_bins = np.full((len(columns), self.bins), np.inf, np.float32), np.zeros(starts[-1], np.int64)
        sizes, merged = np.zeros(len(columns), np.int64), []
        for index, column in enumerate(columns):
            if column.categories is None:
                bins = found[str(index)]
                own = np.unique(bins.cuts.astype(np.float32))
                cuts[index, : len(own)], sizes[index] = own, len(own) + 2
                if min_count > 1 and len(bins.counts) < self.bins and (bins.lows < bins.highs).any():
                    merged.append(column.name)
            else:
                rows = counts["categories"][starts[index] + 1 : starts[index + 1]]
                kept = np.sort(np.argsort(-rows, kind="stable")[: min(self.bins, (rows >= self._rule.min_leaf).sum())])
                category_bins[starts[index] + 1 + kept], sizes[index] = 1 + np.arange(len(kept)), len(kept) + 1
        effects = [f"It made the bins of {', '.join(map(repr, merged))} wider."] if merged else []

        margins, unit, survey = np.zeros(1), 1.0, {}
        if preparation.classes:
            odds = np.log(np.maximum(counts["labels"], min_count) * (preparation.class_weights or 1))
            margins = on_grid(odds - odds.mean() if len(odds) > 2 else self._model.sign * np.diff(odds))
            if ((counts["labels"] > 0) & (counts["labels"] < min_count)).any():
                effects.append(f"The first trees start as if the rarest classes had {min_count} rows.")
        elif preparation.task == "regression":
            margins, unit = yield from self._centre_and_unit(float(counts["labels"][0]), int(counts["rows"]))
        else:
            events = (yield from shared_bins(self, [EVENT_TIMES], _MOST_TIMES, min_count))[EVENT_TIMES]
            if not len(events.counts):
                raise InputError(
                    f"the training rows have {'no' if min_count == 1 else f'fewer than {min_count}'} events, so there "
                    "is nothing to learn. Check data.label and data.positive."
                )
            # Without a floor, each interval starts at an event's own time, which gives the exact risk sets.
            survey["times"] = torch.from_numpy(events.lows if min_count == 1 else np.append(0, events.cuts))
            if min_count > 1:
                effects.append(f"Events count as tied within intervals of time that hold {min_count} or more.")
        arrays = {"cuts": cuts, "category_bins": category_bins, "margins": margins, "unit": np.array(unit)}
        return survey | {"sizes": sizes, "effects": effects} | {k: torch.from_numpy(v) for k, v in arrays.items()}

    def _centre_and_unit(self, total: float, rows: int) -> Generator[Step, Updates, tuple[Floats, float]]:
        """The label's mean, and a power of two near its spread. Both are rounded, to hide the order of their sums."""
        totals = yield from self.total(SPREAD, {"mean": total / rows}, {SPREAD: ()})
        spread = max(float(totals[SPREAD]) / rows, abs(total / rows) * 2**-20) or 1.0
        unit = 2.0 ** round(math.log2(spread))
        return np.array([round(total / rows / unit * 2**16) * unit / 2**16]), unit

    def _check_rows(self, rows: int, min_count: int) -> None:
        if rows < min_count:
            raise SettingError(
                "privacy.min_count", f"the sites have fewer than {min_count} training rows in all. Give them more."
            )
        if rows < 2 * self._rule.min_leaf:
            message = "No tree can split %d training rows into leaves of %d. Lower strategy.min_leaf."
            logger.warning(message, rows, self._rule.min_leaf)

    def report(self, round: Round) -> Sequence[Exhibit]:
        weights, floor = round.weights, round.floor.min_count
        trees, leaves = weights["roots"].numel(), len(weights["left"]) - int(weights["splits"].sum())
        size = (
            f"The model has {trees:,} trees, with {leaves / trees:.1f} leaves on average. XGBoost loads {MODEL_FILE}."
        )
        effects = list(self.survey["effects"])
        if floor > self.min_leaf:
            effects.insert(0, f"It raised the fewest rows of a leaf from {self.min_leaf} to {floor}.")
        notes = (
            [Note(" ".join([f"privacy.min_count is {floor}, which changed the trees.", *effects]))] if effects else []
        )
        return [Note(size), *importance_chart(self._model, weights), *notes]

    def export(self, round: Round, folder: Path) -> None:
        (folder / MODEL_FILE).write_bytes(xgboost_json(self._model, round.weights))
        importance_table(self._model, round.weights).write_csv(folder / IMPORTANCES)
