"""Parts of a network by its layers: their weights, and a narrower copy."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedsim import Model, Round
from fedsim.toolkit.options import describe
from fedsim.toolkit.training import Estimator, layer_of, watching

NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_MIXING = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def model_of(round: Round) -> Model:
    """Return the run's model, for a strategy that cannot work from the weights alone."""
    if round.model is None:
        raise ValueError("it needs the network itself, which Flower's own loop does not provide. Run it in a scenario")
    return round.model


def weights_of(model: Model, layers: list[str]) -> list[str]:
    """The names of these modules' own parameters and buffers."""
    return [name for name in model.names if layer_of(name) in layers]


def last_layers(model: Model, count: int, option: str) -> list[str]:
    """The names of the weights in the last `count` layers. `option` is the key that a refusal names."""
    if count > len(order := model.layers):
        raise ValueError(f"the model has {len(order)} layers with parameters. Lower {option}")
    return weights_of(model, order[len(order) - count :])


def require_network(model: Model) -> None:
    if not model.parameters or isinstance(model.module, Estimator):
        raise ValueError("it needs a network to train. Name a model, such as mlp")


def narrow_shapes(model: Model, width: float) -> dict[str, list[int]]:
    """The shapes of a network with this share of each hidden layer's units. A layer takes the inputs that it gets."""
    module, head = copy.deepcopy(model.module), model.layers[-1]
    whole = {name: tensor.shape for name, tensor in model.module.state_dict().items()}

    def narrow(prefix: str, layer: nn.Module, x: Tensor) -> None:
        if isinstance(layer, _MIXING):
            units = whole[f"{prefix}.weight".lstrip(".")][0]
            units = units if prefix == head else math.ceil(width * units - 1e-9)
            sizes = [units, x.shape[-1] if isinstance(layer, nn.Linear) else x.shape[1] // layer.groups]
        elif isinstance(layer, _NormBase | nn.GroupNorm):
            sizes = [x.shape[1]]
        else:
            return
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            tensor.data = tensor.data[tuple(map(slice, sizes[: tensor.ndim]))]

    try:
        with watching(module, narrow), torch.no_grad():
            module(model.blank_rows())
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"the model does not run at width {width:g} ({describe(error)}). Linear layers, convolutions, BatchNorm "
            "and GroupNorm can be narrowed"
        ) from None
    state = module.state_dict()
    return {name: list(state[name].shape) for name in model.names}


def mixing_weights(model: Model) -> list[str]:
    """Name the weights of the linear layers and convolutions."""
    return weights_of(model, [name for name, layer in model.module.named_modules() if isinstance(layer, _MIXING)])
