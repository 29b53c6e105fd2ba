"""The model that a site is asked to explain, and the rows that it looks at."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedsim.base.client import Client
from fedsim.clients.explaining.layout import Layout
from fedsim.clients.explaining.tables import Array
from fedsim.data.rows import ClientData, Rows
from fedsim.parts import Parts, Weights

NEEDS_NUMBERS = "its inputs are token ids, and a weight on an id means nothing"
_ROWS_AT_ONCE = 1024

Scorer = Callable[[Array], Array]
"""From (rows, inputs) to (rows, classes), with one column for a regression."""


class Site:
    def __init__(self, client: Client, instruction: Parts, state: Parts, data: ClientData) -> None:
        if not data.train.x.is_floating_point():
            raise ValueError(f"the model cannot be explained: {NEEDS_NUMBERS}")
        self.client, self.data = client, data
        self.weights = client.begin(instruction, state)
        self.layout = Layout(client.model.preparation)

    def forward(self, x: Tensor, weights: Weights | None = None) -> Tensor:
        """The scores for flat inputs, by default under the weights that the site was sent."""
        self.client.model.module.eval()
        outputs = self.client.predict(weights or self.weights, x.reshape(-1, *self.data.train.x.shape[1:]))
        return outputs.reshape(len(x), -1)[:, : len(self.layout.classes)]

    @torch.no_grad()
    def scores(self, x: Array, weights: Weights | None = None) -> Array:
        parts = [self.forward(part, weights) for part in torch.from_numpy(x).split(_ROWS_AT_ONCE)]
        return torch.cat(parts).double().numpy()

    def sample(self, rows: Rows, at_most: int, purpose: str) -> tuple[Array, Array]:
        """Flat inputs and targets, in a random order."""
        taken = rows.take(self.data.rng(purpose).permutation(len(rows))[:at_most])
        return taken.x.flatten(1).numpy(), taken.y.numpy()

    def class_shares(self) -> Array:
        if self.layout.is_regression:
            return np.ones(1)
        return np.bincount(self.data.train.y.numpy(), minlength=len(self.layout.classes)) / len(self.data.train)
