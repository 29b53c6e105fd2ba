"""The model that a site is asked to explain, and the rows that it looks at."""

import numpy as np
import torch
from torch import Tensor

from fedsim import Client, ClientData, Model, Parts, Rows, Weights
from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.surrogate import Fitting, Surrogate, fit_surrogate
from fedsim.clients.explaining.tables import Array
from fedsim.clients.explaining.tokens import TokenLayout

ASKED = "explaining"
"""The part of an instruction that holds a query's settings."""
TABLES = "explaining-tables"
_MOST_INPUTS = 2**26
_LEAST_PAIRS, _MOST_PAIRS, _SHUFFLED_INPUTS = 64, 512, 2**21


def layout_of(model: Model) -> Layout:
    if model.pretrained and model.preparation.tokenized:
        return TokenLayout(model.preparation, model.pretrained.encoder)
    return Layout(model.preparation)


class Site:
    def __init__(self, client: Client, instruction: Parts, state: Parts, data: ClientData) -> None:
        self.client, self.data, self.asked = client, data, instruction[ASKED]
        self.weights = client.begin(instruction, state)
        self.layout = layout_of(client.model)
        self.word_rows = max(self.asked["word_rows"], data.floor.min_count)

    @property
    def pairs(self) -> int:
        """How many rows go through the model for each shuffled column. It is fewer with a text's many inputs."""
        fitting = min(_SHUFFLED_INPUTS // self.layout.count, _MOST_PAIRS)
        return max(fitting, _LEAST_PAIRS, self.data.floor.min_count)

    def forward(self, x: Tensor, weights: Weights | None = None) -> Tensor:
        """(rows, classes), with one column for a regression. By default under the weights that the site was sent."""
        outputs = self.client.predict(weights or self.weights, x)
        return outputs.reshape(len(x), -1)[:, : len(self.layout.classes)]

    @torch.no_grad()
    def scores(self, x: Tensor, weights: Weights | None = None) -> Array:
        scores = torch.empty(len(x), len(self.layout.classes), dtype=torch.float64)
        for part in self.client.model.passes(x, self.client.train):
            scores[part] = self.forward(x[part], weights).double()
        return scores.numpy()

    def surrogate(self, x: Tensor, scores: Array) -> Surrogate:
        return fit_surrogate(self.layout.inputs(x, self.word_rows), scores, Fitting(**self.asked["fitting"]))

    def sample(self, rows: Rows, at_most: int, purpose: str) -> Rows:
        """A sample of rows in random order. It has fewer for large images, because the surrogate copies them."""
        count = min(at_most, -(-_MOST_INPUTS // rows.x[0].numel()))
        return rows.take(self.data.rng(purpose).permutation(len(rows))[:count])

    def disclosable(self, x: Tensor) -> Tensor:
        """The inputs as a table that leaves the site may see them."""
        return self.layout.without_exceptions(x, self.data.floor)

    def without_rare_labels(self, rows: Rows) -> Rows:
        """Leave out the rows of rare labels, because a table that learns from them would reveal their inputs."""
        floor, y = self.data.floor, rows.y.numpy()
        if self.layout.is_regression:
            rare = floor.standing_out(y.astype(np.float64))
        else:
            rare = np.flatnonzero(floor.are_rare(np.bincount(y))[y])
        if not len(rare):
            return rows
        floor.withhold("the explanation of a rare label")
        return rows.take(np.delete(np.arange(len(rows)), rare))

    def class_shares(self) -> Array:
        """Each class's share of the rows. A rare class gets zero, like one that the site lacks."""
        if self.layout.is_regression:
            return np.ones(1)
        train, floor = self.data.train, self.data.floor
        counts = np.bincount(train.y.numpy(), minlength=len(self.layout.classes))
        if floor.are_rare(counts).any():
            floor.withhold("the explanation of a rare label")
        return floor.told_counts(counts, len(train)) / len(train)
