"""A problem whose constants are known, so that the rate can be checked and not only estimated."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from fedsim import WEIGHTS, Chart, Client, ClientData, Exhibit, Parts, Reply, SettingError, batches, optimizing
from fedsim.clients.optimization.shampoo.bound import Constants
from fedsim.clients.optimization.shampoo.optimizer import Shampoo
from fedsim.toolkit.options import Count
from fedsim.toolkit.randomness import stream
from fedsim.toolkit.training import count_steps

_POINTS_DRAWN = 64


def noise(steps: Count = 1024, entries: Count = 128, run_seed: int = 0) -> NDArray[np.float64]:
    """A row for each step: what is added to that step's gradient. Its mean squared norm is 1."""
    return stream(run_seed, "gradient noise").normal(0, entries**-0.5, (steps, entries))


class Bowl(nn.Module):
    """f(X) = sum log(1 + (X - T)^2) / 2 from X = 0, for a random T of squared norm 2. Its smoothness is 1."""

    target: Tensor

    def __init__(
        self,
        inputs: int,
        rows: Annotated[Count, Field(description="The rows of the matrix X, which has one entry per input.")] = 16,
    ) -> None:
        super().__init__()
        if inputs % rows:
            raise SettingError("model.rows", f"{inputs:,} entries do not fill {rows:,} rows. Choose a divisor.")
        self.matrix, target = nn.Parameter(torch.zeros(rows, inputs // rows)), torch.randn(rows, inputs // rows)
        self.register_buffer("target", target * math.sqrt(2) / target.norm(), persistent=False)

    def value(self, matrix: Tensor) -> Tensor:
        return (matrix - self.target).square().log1p().sum() / 2

    def gradient(self, matrix: Tensor) -> Tensor:
        return (matrix - self.target) / (1 + (matrix - self.target).square())

    def forward(self, x: Tensor) -> Tensor:
        """A loss for each row, whose gradient is that of f plus the row."""
        return self.value(self.matrix) + x @ self.matrix.flatten()


class RateClient(Client):
    """Follows the noise-free gradient at every step. Shampoo and SGD are tuned to a round's steps."""

    stands_alone = True
    default_model = f"{__name__}:Bowl"

    def setup(self) -> None:
        if not isinstance(self.model.module, Bowl):
            raise ValueError("it knows the constants of its own problem only. For your model use `client: shampoo`")
        self.bowl = self.model.module

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        weights, constants = self.begin(instruction, state), self._constants(data)
        matrix, norms, steps = (
            weights["matrix"],
            state.setdefault("norms", []),
            count_steps(len(data.train), self.train),
        )
        with optimizing(weights, self.train, state, self.train.lr_in(data.round)) as optimizer, torch.no_grad():
            if isinstance(optimizer, Shampoo):
                optimizer.param_groups[0].update(constants.tuned_for(steps))
            elif self.train.is_plain_sgd:
                optimizer.param_groups[0]["lr"] = min(math.sqrt(2 * constants.gap / (constants.variance * steps)), 1)
            for batch in batches(data, self.train):
                gradient = self.bowl.gradient(matrix)
                norms.append(torch.linalg.matrix_norm(gradient, "nuc").item())
                matrix.grad = gradient + batch.x.mean(dim=0).view_as(matrix)
                optimizer.step()
        return Reply({WEIGHTS: {"matrix": matrix.detach()}}, len(data.train), self.bowl.value(matrix).item())

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        if "norms" not in state:
            return {}
        mean, bound = float(np.mean(state["norms"])), self._constants(data).bound(len(state["norms"]))
        return {"share_of_bound": mean / bound, "mean_nuclear_norm": mean, "bound": bound}

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        if "norms" not in state:
            return []
        totals, constants = np.cumsum(state["norms"]), self._constants(data)
        steps = np.unique(np.linspace(len(totals) / _POINTS_DRAWN, len(totals), _POINTS_DRAWN).clip(1).astype(int))
        columns = {"steps": steps, "mean nuclear norm": totals[steps - 1] / steps, "bound": map(constants.bound, steps)}
        caption = "The settings are tuned for the whole run, so the bound applies only to the last point."
        return [Chart("The gradient norm and its bound", columns, caption, log=True)]

    def _constants(self, data: ClientData) -> Constants:
        rows, columns = self.bowl.target.shape
        gap = self.bowl.value(torch.zeros(rows, columns)).item()
        return Constants(rows, columns, 1.0, 1 / self.train.batch_rows(len(data.train)), gap)
