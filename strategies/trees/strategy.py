"""Gradient-boosted trees from the sites' summed histograms."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from fedsim import Exhibit, Note, Parts, Round, SettingError, Steps, Weights
from fedsim.clients.trees.client import HISTOGRAMS, IN_THE_CLEAR, RISK_SETS
from fedsim.clients.trees.columns import MOST_BINS, Binning
from fedsim.clients.trees.ensemble import Ensemble
from fedsim.clients.trees.losses import baseline_hazards, on_grid
from fedsim.strategies.statistics.base import Asking, PooledStatistic
from fedsim.strategies.trees.growing import GrowingTrees
from fedsim.strategies.trees.importances import importance_chart, importance_table
from fedsim.strategies.trees.splits import Cells, SplitRule
from fedsim.strategies.trees.survey import Survey, take_survey
from fedsim.strategies.trees.xgboost_file import xgboost_json

MODEL_FILE, IMPORTANCES = "model.json", "importances.csv"
_CELLS_IN_A_REPLY = 2**18
"""The trees of several classes grow in the same requests, as many as keep a reply under this size."""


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
        depth: Annotated[int, Field(ge=1, le=12, description="The maximum depth of a tree.")] = 6,
        learning_rate: Annotated[float, Field(gt=0, le=1, description="The factor on each leaf's value.")] = 0.1,
        min_leaf: Annotated[
            int,
            Field(ge=1, description="The minimum number of training rows in a leaf. `privacy.min_count` may raise it."),
        ] = 20,
        l2: Annotated[float, Field(ge=0, description="The ridge penalty on a leaf's value.")] = 1.0,
        bins: Annotated[
            int, Field(ge=2, le=MOST_BINS, description="The maximum number of bins for a column.")
        ] = MOST_BINS,
    ) -> None:
        self.depth, self.learning_rate, self.min_leaf, self.l2, self.bins = depth, learning_rate, min_leaf, l2, bins
        self.surveyed: tuple[Any, ...] = ()
        """The `Survey` of the first round, in a form that a checkpoint takes."""
        self.untold: Parts = {}
        """What the sites must do to their rows before their next sums. It travels with the next request."""

    def defaults(self) -> dict[str, Any]:
        # A level's few small torch calls gain nothing from threads, which then spin beside numpy's work.
        # The chunk bounds the histograms that are in memory at once.
        return super().defaults() | {"evaluate.every": 5, "runtime.threads": 1, "runtime.chunk": 16}

    def setup(self, round: Round) -> None:
        if not isinstance(model := round.model, Ensemble):
            raise SettingError("model", "boosted-trees grows its own model. Remove it.")
        if model.preparation.features:  # else the rows are arrays, whose values serve as columns
            super().setup(round)
        if round.sees_each_site and round.floor.min_count > 1:
            raise SettingError("privacy.secure_sum", IN_THE_CLEAR)
        self._model, self._rule = model, SplitRule(max(self.min_leaf, round.floor.min_count), self.l2)

    def steps(self, round: Round) -> Steps:
        model, untold, added = self._model, self.untold, list[Weights]()
        if not self.surveyed:
            survey = yield from take_survey(self, model, self.bins, self._rule.min_leaf, round.floor.min_count)
            self.surveyed, untold = tuple(survey), {"start": survey.margins}
            added.append(model.before_any_tree(Binning(model.columns, survey.bins.numpy())))
        if round.is_evaluated:
            untold = untold | {"scores": True}
        untold = yield from self._with_loss(round, untold)

        survey, cells, splits = Survey(*self.surveyed), self._cells, np.zeros((1, self.depth), np.int64)
        together, roots = max(_CELLS_IN_A_REPLY // (len(cells.bin) << max(self.depth - 2, 0)), 1), list[int]()
        for first in range(0, model.margins, together):
            outputs = range(first, min(first + together, model.margins))
            trees, untold = yield from self._grow(round, outputs, untold)
            # The first trees also hold the starting margins, so the model is nothing but trees.
            start = survey.margins.numpy()[first + trees.tree] * (round.number == 1)
            steps = on_grid(self.learning_rate * self._rule.leaf_values(trees.sums)) * survey.unit
            values = (start + steps).astype(np.float32)
            untold["leaves"] = torch.from_numpy(values - start)
            nodes, sets = (sum(len(own.get(name, ())) for own in (round.weights, *added)) for name in ("left", "sets"))
            added.append(trees.as_weights(values, survey.unit, model.set_size, nodes, sets))
            roots += range(nodes, nodes + len(outputs))
            splits[0, : len(trees.splits)] += trees.splits
        self.untold = untold
        added.append({"roots": torch.tensor([roots]), "splits": torch.from_numpy(splits)})
        names = dict.fromkeys(name for own in added for name in own)
        return {name: torch.cat([own[name] for own in added if name in own]) for name in names}

    def _with_loss(self, round: Round, untold: Parts) -> Asking[Parts]:
        """Add what a site needs for its derivatives. The Cox loss takes one more sum, over the risk sets."""
        survey = Survey(*self.surveyed)
        if survey.times is None:
            return untold | {"loss": {"unit": survey.unit}}
        instruction = untold | {"turn": [round.number, 0, 1, -1], "bins": survey.bins, "times": survey.times}
        totals = yield from self.total(RISK_SETS, instruction, {RISK_SETS: (2, len(survey.times) + 1)})
        return {"loss": {"times": survey.times, "baseline": torch.from_numpy(baseline_hazards(*totals[RISK_SETS]))}}

    def _grow(self, round: Round, outputs: range, untold: Parts) -> Asking[tuple[GrowingTrees, Parts]]:
        """A tree for each of these outputs, and their last splits, which the sites have not been told."""
        trees, bins = GrowingTrees(len(outputs), self._cells, self._rule), Survey(*self.surveyed).bins
        while len(trees.asked) and (level := len(trees.splits)) < self.depth:
            turn = [round.number, outputs.start, outputs.stop, level]
            instruction = untold | {"turn": turn, "bins": bins, "slots": trees.slots()}
            shape = len(trees.asked), len(self._cells.bin), 3
            totals = yield from self.total(HISTOGRAMS, instruction, {HISTOGRAMS: shape})
            untold = {"splits": trees.split(totals[HISTOGRAMS].transpose(2, 0, 1).copy())}
        return trees, untold

    @cached_property
    def _cells(self) -> Cells:
        return Cells(Binning(self._model.columns, Survey(*self.surveyed).bins.numpy()))

    def report(self, round: Round) -> Sequence[Exhibit]:
        weights, floor = round.weights, round.floor.min_count
        trees, leaves = weights["roots"].numel(), len(weights["left"]) - int(weights["splits"].sum())
        size = (
            f"The model has {trees:,} trees, with {leaves / trees:.1f} leaves on average. XGBoost loads {MODEL_FILE}."
        )
        effects = list(Survey(*self.surveyed).floor_effects)
        if floor > self.min_leaf:
            effects.insert(0, f"It raised the fewest rows of a leaf from {self.min_leaf} to {floor}.")
        notes = (
            [Note(" ".join([f"privacy.min_count is {floor}, which changed the trees.", *effects]))] if effects else []
        )
        return [Note(size), *importance_chart(self._model, weights), *notes]

    def export(self, round: Round, folder: Path) -> None:
        (folder / MODEL_FILE).write_bytes(xgboost_json(self._model, round.weights))
        importance_table(self._model, round.weights).write_csv(folder / IMPORTANCES)
