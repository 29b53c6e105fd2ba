"""The plain loop's convolutions with the channels last in memory, where the processor's kernels are fastest."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fedsim.errors import CODE_FAILURES
from fedsim.parts import Weights, own
from fedsim.randomness import keyed_globals
from fedsim.training.patches import has_large, using_patches

if TYPE_CHECKING:
    from fedsim.base.client import Client

_SEEING_WEIGHTS = "work", "loss", "penalty", "predict", "parameter_groups"


def find_kernels(client: "Client", two_rows: Tensor) -> frozenset[str]:
    """The weights to lay out so. None where the user's code could tell, as a `view` of an image can."""
    model = client.model
    layers = [name for name, layer in model.module.named_modules() if isinstance(layer, nn.Conv2d)]
    kernels = frozenset(f"{name}.weight".lstrip(".") for name in layers).intersection(model.parameters)
    stay_inside = isinstance(client.train.optimizer, str) and not client.overrides(*_SEEING_WEIGHTS)
    # Without the patches, turning a large kernel's layout at every step costs more than this one saves.
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    is_slower = has_avx512 and has_large(map(model.module.get_parameter, kernels))
    is_wanted = kernels and stay_inside and not model.packaged and not is_slower
    return kernels if is_wanted and _is_unnoticed(client, kernels, two_rows) else frozenset()


def laid_out(weights: Weights, kernels: frozenset[str]) -> Weights:
    """A copy of each tensor."""
    return {
        name: tensor.detach().clone(memory_format=torch.channels_last) if name in kernels else own(tensor)
        for name, tensor in weights.items()
    }


def _is_unnoticed(client: "Client", kernels: frozenset[str], x: Tensor) -> bool:
    model, start = client.model, client.model.module.state_dict()
    usual = {name: start[name] for name in model.names}
    weights = laid_out(usual, kernels)
    try:
        with keyed_globals(0, "survey"), torch.enable_grad(), using_patches(weights[name] for name in kernels):
            is_alike = torch.allclose(model(weights, x), model(usual, x), rtol=1e-2, atol=1e-4)
            leaves = [weights[name].requires_grad_() for name in kernels]
            with model.training():
                torch.autograd.grad(model(weights, x).sum(), leaves, allow_unused=True)
    except CODE_FAILURES:
        return False
    return is_alike
