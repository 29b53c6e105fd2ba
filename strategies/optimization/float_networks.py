"""One network that is exact on every client's table, after Park, Park and Hwang 2026 (arXiv:2605.01702)."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import numpy as np
import safetensors.torch
from pydantic import Field
from torch import nn

from fedsim import Client, Exhibit, InputError, Note, Part, Parts, Round, Strategy, Table, Updates
from fedsim.clients.optimization.float_networks.activations import Activation
from fedsim.clients.optimization.float_networks.client import BLOCKS, INPUTS, ROWS, SEND_ROWS, CompilingClient
from fedsim.clients.optimization.float_networks.compiler import compile_blocks
from fedsim.clients.optimization.float_networks.network import ACTIVATION, average, concatenate, from_json, to_json
from fedsim.clients.optimization.float_networks.point import Block
from fedsim.clients.optimization.float_networks.targets import Targets

logger = logging.getLogger("fedsim")

NETWORK = "network.safetensors"


class FloatNetworks(Strategy):
    """Joins the clients' compiled networks into one (after Park, Park and Hwang 2026, arXiv:2605.01702).

    The hidden units are concatenated. At any input, at most one point's units are active, so the result is exact on
    every client's table.
    """

    client = "float-networks"
    has_global_model = False
    outputs = (NETWORK,)

    def __init__(
        self,
        merge: Annotated[
            Literal["concatenate", "pool", "average"],
            Field(
                description="`pool` compiles the clients' rows at the server, for clients that share points. "
                "`average` takes the mean of their weights, to show that it fails."
            ),
        ] = "concatenate",
    ) -> None:
        self.merge = merge
        self.activation: Activation = "relu"
        self.received: dict[str, Any] = {}
        self.inputs: list[str] = []
        self.blocks: list[Any] = []

    def defaults(self) -> dict[str, Any]:
        return {"rounds": 1}

    def equip(self, client: Client, round: Round) -> None:
        self.activation = cast(CompilingClient, client).activation

    def instruct(self, round: Round, client: str) -> Parts:
        return {SEND_ROWS: True} if self.merge == "pool" else {}

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        return {BLOCKS: self.blocks}

    def expects(self, round: Round) -> dict[str, Part]:
        return {INPUTS: Part(), ROWS if self.merge == "pool" else BLOCKS: Part()}

    def aggregate(self, updates: Updates) -> None:
        for client, inputs in updates.part(INPUTS).each().items():
            self.inputs = self.inputs or inputs
            if inputs != self.inputs:
                raise InputError(f"client {client} has the inputs {inputs}, and others {self.inputs}. Name them alike.")
        for client, points in updates.part(ROWS if self.merge == "pool" else BLOCKS).each().items():
            if points is None:
                logger.warning("Client %s takes no part, because its min_count lets no single point leave.", client)
            else:
                self.received[client] = points
        if not self.received:
            raise InputError(
                "no site has sent its points, because the network of float-networks holds each row exactly. "
                "If the rows may leave the sites, set privacy.min_count to 1."
            )
        try:
            blocks = self._merged({client: self.received[client] for client in sorted(self.received)})
            concatenate(blocks, self.activation)  # each client's share may be small enough, and the whole too large
        except ValueError as error:
            raise InputError(f"the clients' tables together: {error}") from None
        self.blocks = list(map(to_json, blocks))

    def report(self, round: Round) -> Sequence[Exhibit]:
        layers = [layer for layer in self._network() if isinstance(layer, nn.Linear)]
        columns = {
            "layer": range(1, len(layers) + 1),
            "units": [layer.out_features for layer in layers],
            "weights that are not 0": [layer.weight.count_nonzero() for layer in layers],
        }
        made = "The clients' weights were averaged, which ruins exactness." if self.merge == "average" else ""
        made = made or f"A network was compiled for {len(self.blocks):,} points, and checked on them in float32."
        caption = (
            f"Its activation is {self.activation}, and its inputs are {', '.join(self.inputs)}. {NETWORK} holds it."
        )
        return [Note(made, conclusion=True), Table("The network", columns, caption)]

    def export(self, round: Round, folder: Path) -> None:
        metadata = {INPUTS: json.dumps(self.inputs), ACTIVATION: self.activation}
        content = safetensors.torch.save(self._network().state_dict(), metadata)
        (folder / NETWORK).write_bytes(content)

    def _network(self) -> nn.Sequential:
        return concatenate(list(map(from_json, self.blocks)), self.activation)

    def _merged(self, received: dict[str, Any]) -> list[Block]:
        if self.merge == "pool":
            return compile_blocks(
                Targets.of(*map(np.concatenate, zip(*received.values(), strict=True))), self.activation
            )
        networks = {client: list(map(from_json, blocks)) for client, blocks in received.items()}
        if self.merge == "average":
            return average(list(networks.values()))
        holders: dict[tuple[float, ...], str] = {}
        for client, blocks in networks.items():
            for (_, biases), *_ in blocks:
                point = tuple((-biases[: len(self.inputs)]).tolist())
                if (other := holders.setdefault(point, client)) != client:
                    raise ValueError(
                        f"clients {other} and {client} both hold the input {list(point)}. Set strategy.merge to pool."
                    )
        return [block for blocks in networks.values() for block in blocks]
