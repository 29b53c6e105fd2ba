"""A client that compiles its table, and as a baseline one that trains on it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from fedsim import AsWritten, Client, ClientData, Exhibit, Parts, Preprocessor, Reply, Rows, Weights
from fedsim.clients.optimization.float_networks import table
from fedsim.clients.optimization.float_networks.activations import Activation
from fedsim.clients.optimization.float_networks.compiler import answers, compile_blocks, differentiate
from fedsim.clients.optimization.float_networks.network import concatenate, from_json, to_json
from fedsim.clients.optimization.float_networks.targets import Floats, Targets
from fedsim.toolkit.data import name_key
from fedsim.toolkit.options import Count
from fedsim.toolkit.training import mlp

BLOCKS, INPUTS, ROWS, SEND_ROWS = "blocks", "inputs", "rows", "send-rows"


class _TableClient(Client):
    def answers(self, instruction: Parts, state: Parts, rows: Rows) -> tuple[Floats, Floats]:
        """The shared network's values and gradients."""
        raise NotImplementedError

    def defaults(self) -> dict[str, Any]:
        return {"data.task": "none", "data.test": 0}

    def check(self, rows: Rows) -> None:
        table.read_targets(rows.cells)

    def score(self, weights: Weights, rows: Rows) -> dict[str, float]:
        return {}

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        return table.match(table.read_targets(data.train.cells), *self.answers(instruction, state, data.train))

    def combine(self, figures: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        return table.over_all_rows(figures)

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        return table.charts(table.read_targets(data.train.cells), *self.answers(instruction, state, data.train))


class CompilingClient(_TableClient):
    """Sends the hidden units of its points, and checks the shared network on its rows.

    The units reveal its table, so they pass only a disclosure floor of 1.
    """

    default_model = "none"
    as_written = AsWritten(columns=(table.VALUE,))

    def __init__(
        self, activation: Annotated[Activation, Field(description="The activation between the linear layers.")] = "relu"
    ) -> None:
        self.activation = activation

    def check(self, rows: Rows) -> None:
        with table.locating(rows.cells):
            compile_blocks(table.read_targets(rows.cells), self.activation)

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        cells = data.train.cells
        targets, parts = table.read_targets(cells), {INPUTS: list(table.gradient_columns(cells.columns, cells.origin))}
        if not data.floor.admits(1, "each point of its table"):
            return Reply(parts | {ROWS if SEND_ROWS in instruction else BLOCKS: None}, len(targets))
        if SEND_ROWS in instruction:
            return Reply(parts | {ROWS: [column.tolist() for column in vars(targets).values()]}, len(targets))
        return Reply(parts | {BLOCKS: list(map(to_json, compile_blocks(targets, self.activation)))}, len(targets))

    def answers(self, instruction: Parts, state: Parts, rows: Rows) -> tuple[Floats, Floats]:
        network = concatenate(list(map(from_json, instruction[BLOCKS])), self.activation).to(rows.x.dtype)
        return answers(network, table.read_targets(rows.cells))


class Fitted(nn.Module):
    """An MLP on a table's standardised inputs. By default it has about as many weights as 512 points need."""

    def __init__(
        self,
        preparation: Preprocessor,
        hidden: Annotated[tuple[Count, ...], Field(description="The widths of the hidden layers.")] = (96, 64),
    ) -> None:
        super().__init__()
        keys = [name_key(feature.name) for feature in preparation.features]
        self.columns = [keys.index(name) for name in table.gradient_columns(keys, "data.source")]
        self.means = [preparation.features[index].mean for index in self.columns]
        self.spreads = [preparation.features[index].spread or 1.0 for index in self.columns]
        self.layers = mlp(len(self.columns), 1, hidden)

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.layers((x[:, self.columns] - x.new_tensor(self.means)) / x.new_tensor(self.spreads))
        return outputs


class FittingClient(_TableClient):
    """Descends on the squared errors of the value and of the gradient, both for standardised inputs."""

    default_model = f"{__name__}:Fitted"
    as_written = AsWritten(columns=(table.VALUE,), prepared=True)

    def setup(self) -> None:
        if not isinstance(self.model.module, Fitted):
            raise ValueError(f"it needs the model {self.default_model}. Remove `model`, or name that")
        self.columns, self.spreads = self.model.module.columns, self.model.module.spreads

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        wanted: Targets = table.read_targets(batch.cells)
        outputs = self.predict(weights, x := batch.x.clone().requires_grad_())[:, 0]
        (found,) = torch.autograd.grad(outputs, x, x.new_tensor(wanted.upstream), create_graph=True)
        miss = (found[:, self.columns] - x.new_tensor(wanted.gradients)) * x.new_tensor(self.spreads)
        return (outputs - x.new_tensor(wanted.values)).square() + miss.square().sum(dim=1)

    def answers(self, instruction: Parts, state: Parts, rows: Rows) -> tuple[Floats, Floats]:
        upstream = rows.x.new_tensor(table.read_targets(rows.cells).upstream)
        values, gradients = differentiate(partial(self.predict, self.begin(instruction, state)), rows.x, upstream)
        return values.float().numpy(), gradients[:, self.columns].float().numpy()
