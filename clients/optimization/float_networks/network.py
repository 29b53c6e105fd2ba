"""Small networks side by side as one: hidden units are joined, and outputs added."""

import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from fedsim.clients.optimization.float_networks.activations import Activation, construction_of
from fedsim.clients.optimization.float_networks.point import Block, Construction

ACTIVATION = "activation"
"""The activation's key in a saved network's metadata. A file without it holds a ReLU network."""
MAX_WEIGHTS = 2**25


def check_size(widths: Sequence[int]) -> None:
    if (count := sum(before * after for before, after in pairwise(widths))) > MAX_WEIGHTS:
        raise ValueError(
            f"the network would have at least {count:,} weights, and the limit is {MAX_WEIGHTS:,}. "
            "They grow with the square of the points, so use fewer."
        )


def concatenate(blocks: Sequence[Block], activation: Activation) -> nn.Sequential:
    """No unit of one block reads a unit of another."""
    depth, construction = max(map(len, blocks)), construction_of(activation)
    layers = list(zip(*(_deepened(block, depth, construction) for block in blocks), strict=True))
    widths = [blocks[0][0][0].shape[1], *(sum(len(bias) for _, bias in layer) for layer in layers[:-1]), 1]
    check_size(widths)
    weights: dict[str, torch.Tensor] = {}
    for number, layer in enumerate(layers):
        matrices, biases = ([torch.from_numpy(array) for array in arrays] for arrays in zip(*layer, strict=True))
        is_last = number == depth - 1
        joined = torch.cat(matrices, dim=int(is_last)) if is_last or not number else torch.block_diag(*matrices)
        weights |= {
            f"{2 * number}.weight": joined,
            f"{2 * number}.bias": torch.zeros(1) if is_last else torch.cat(biases),
        }
    return _sequential(weights, construction)


def average(networks: Sequence[Sequence[Block]]) -> list[Block]:
    """The mean of the networks' weights, with zeros for the units that one lacks. It ruins exactness."""
    forms = {tuple(weight.shape for weight, _ in block) for blocks in networks for block in blocks}
    if len(forms) > 1:
        raise ValueError("the points' networks differ in shape, so they have no mean. Use strategy.merge: concatenate.")
    means = []
    for index in range(max(map(len, networks))):
        layers = zip(*(blocks[index] for blocks in networks if index < len(blocks)), strict=True)
        sums = [(sum(w for w, _ in layer), sum(b for _, b in layer)) for layer in layers]
        means.append(from_json([[array / len(networks) for array in layer] for layer in sums]))
    return means


def load_network(path: str | os.PathLike[str]) -> nn.Sequential:
    """Load the network that a run of `float-networks` saved.

    Args:
        path: The run's `network.safetensors`, whose metadata names the activation.
    """
    with safetensors.safe_open(path, "pt") as file:
        activation = (file.metadata() or {}).get(ACTIVATION, "relu")
    return _sequential(safetensors.torch.load_file(path), construction_of(activation))


def to_json(block: Block) -> list[Any]:
    return [[weight.tolist(), bias.tolist()] for weight, bias in block]


def from_json(layers: list[Any]) -> Block:
    return [(np.array(weight, np.float32), np.array(bias, np.float32)) for weight, bias in layers]


def _deepened(block: Block, depth: int, construction: Construction) -> Block:
    relay = construction.relay(block[-1][0].shape[1])
    return [*block[:-1], *[relay] * (depth - len(block)), block[-1]]


def _sequential(weights: dict[str, torch.Tensor], construction: Construction) -> nn.Sequential:
    shapes = [weights[f"{number}.weight"].shape for number in range(0, len(weights), 2)]
    pairs = ((nn.Linear(inputs, outputs, device="meta"), construction.module()) for outputs, inputs in shapes)
    network = nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])
    network.load_state_dict(weights, assign=True)
    return network
