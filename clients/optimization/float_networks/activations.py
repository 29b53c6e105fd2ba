"""The activations that the paper names."""

from typing import Literal

from torch import nn

from fedsim.clients.optimization.float_networks.point import Construction
from fedsim.clients.optimization.float_networks.relu import Relu
from fedsim.clients.optimization.float_networks.smooth import Smooth
from fedsim.toolkit.options import brief, suggest

Activation = Literal["relu", "elu", "gelu", "swish", "sigmoid", "tanh"]

_CONSTRUCTIONS: dict[str, Construction] = {
    "relu": Relu(),
    "elu": Smooth(nn.ELU, off=-1, rest=0, slope=1, on=64),
    "gelu": Smooth(nn.GELU, off=0, rest=0, slope=0.5, on=64),
    "swish": Smooth(nn.SiLU, off=0, rest=0, slope=0.5, on=64),
    "sigmoid": Smooth(nn.Sigmoid, off=0, rest=0.5, slope=0.25, on=1),
    "tanh": Smooth(nn.Tanh, off=-1, rest=0, slope=1, on=1),
}


def construction_of(activation: str) -> Construction:
    if activation not in _CONSTRUCTIONS:
        raise ValueError(f"there is no activation {brief(activation)}. {suggest(activation, _CONSTRUCTIONS)}")
    return _CONSTRUCTIONS[activation]
