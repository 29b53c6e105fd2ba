"""The layers of any network in the order in which they run, found by running it."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedsim.errors import describe
from fedsim.models.model import Model
from fedsim.parts import Weights

NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_MIXING = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def trained_layers(model: Model) -> list[str]:
    """The modules that hold parameters themselves. The last of them is the head."""
    if model.packaged:
        raise ValueError("it cannot look inside a pretrained model. Use another model, or a strategy for LoRA")
    owners, order = {name.rpartition(".")[0] for name in model.parameters}, list[str]()
    with _watching(model.module, lambda name, layer, x: order.append(name)), torch.no_grad():
        model.module(_blank_rows(model))
    return list(dict.fromkeys(name for name in reversed(order) if name in owners))[::-1]


def weights_of(model: Model, layers: list[str]) -> list[str]:
    """The names of these modules' own parameters and buffers."""
    return [name for name in model.names if name.rpartition(".")[0] in layers]


def with_features(model: Model, head: str, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs, and for each row the inputs of the layer `head`."""
    seen: list[Tensor] = []
    with model.module.get_submodule(head).register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0])):
        return model(weights, x), seen[-1].flatten(1)


def narrow_shapes(model: Model, width: float) -> dict[str, list[int]]:
    """The shapes of a network with this share of each hidden layer's units. A layer takes the inputs that it gets."""
    module, head = copy.deepcopy(model.module), trained_layers(model)[-1]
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
        with _watching(module, narrow), torch.no_grad():
            module(_blank_rows(model))
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"the model does not run at width {width:g} ({describe(error)}). Linear layers, convolutions, BatchNorm "
            "and GroupNorm can be narrowed"
        ) from None
    state = module.state_dict()
    return {name: list(state[name].shape) for name in model.names}


def mixing_weights(model: Model) -> list[str]:
    """Those of the linear layers and convolutions."""
    return weights_of(model, [name for name, layer in model.module.named_modules() if isinstance(layer, _MIXING)])


@contextmanager
def _watching(module: nn.Module, see: Callable[[str, nn.Module, Tensor], None]) -> Iterator[None]:
    def before(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        see(name, layer, inputs[0] if inputs else torch.empty(0))

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            hooks.enter_context(layer.register_forward_pre_hook(partial(before, name)))
        yield


def _blank_rows(model: Model) -> Tensor:
    dtype = torch.int64 if model.preparation.text else next(model.module.parameters()).dtype
    return torch.zeros(2, *model.preparation.shape, dtype=dtype)
