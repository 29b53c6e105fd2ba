"""Sequential training's convolutions with the channels last in memory, where the processor's kernels are fastest."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from torch.overrides import TorchFunctionMode

from fedsim.common.errors import CODE_FAILURES
from fedsim.common.parts import Weights, own
from fedsim.common.randomness import keyed_globals
from fedsim.core.client import Client
from fedsim.core.spec import OBJECTIVE_HOOKS, STEP_HOOKS, MethodSpec
from fedsim.models.model import Model
from fedsim.models.modules import has_gradient_hooks, layer_of

_RUNNING_THE_MODEL = OBJECTIVE_HOOKS | {"work"}


def find_kernels(client: Client, spec: MethodSpec, two_rows: Tensor) -> frozenset[str]:
    """Name the convolution kernels that may be laid out with their channels last.

    There are none if the user's code could notice the layout, as a `view` of an image does.
    """
    model = client.model
    layers = [name for name, layer in model.module.named_modules() if isinstance(layer, nn.Conv2d)]
    kernels = frozenset(f"{name}.weight".lstrip(".") for name in layers).intersection(model.parameters)
    # Without the patches, turning a large kernel's layout at every step costs more than this one saves.
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    is_slower = (has_avx512 or shows_weights(client, spec)) and has_large(map(model.module.get_parameter, kernels))
    is_wanted = (
        kernels
        and spec.client_hooks.isdisjoint(_RUNNING_THE_MODEL)
        and not (model.pretrained or is_slower or model.has_other_references or has_gradient_hooks(model.module))
    )
    return kernels if is_wanted and _is_unnoticed(client, kernels, two_rows) else frozenset()


def shows_weights(client: Client, spec: MethodSpec) -> bool:
    """Whether the user's code is given the weights between steps, and so may take a `view` of them."""
    return not (isinstance(client.train.optimizer, str) and spec.client_hooks.isdisjoint(STEP_HOOKS))


def laid_out(weights: Weights, kernels: frozenset[str]) -> Weights:
    """Copy the weights, with the channels of `kernels` last."""
    return {
        name: tensor.detach().clone(memory_format=torch.channels_last) if name in kernels else own(tensor)
        for name, tensor in weights.items()
    }


def convolving(model: Model, weights: Weights) -> Callable[[], AbstractContextManager[object]]:
    """Return a context manager for each step's passes. If a kernel keeps its layout, its inputs are converted."""
    kernels = {name: weights[name] for name in model.channels_last}
    usual = [name for name, kernel in kernels.items() if kernel.stride(1) != 1]
    if not usual or has_large(kernels.values()):
        return partial(using_patches, kernels.values())
    layers = [model.module.get_submodule(layer_of(name)) for name in usual]
    return partial(
        _turning_images, [layer for layer in layers if type(layer) is nn.Conv2d and not layer._forward_hooks]
    )


def _turning_images(layers: list[nn.Module]) -> ExitStack:
    def turned(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs)

    undo = ExitStack()
    for layer in layers:
        undo.enter_context(layer.register_forward_pre_hook(turned))
    return undo


def _is_unnoticed(client: Client, kernels: frozenset[str], x: Tensor) -> bool:
    model, usual = client.model, client.model.initial_weights()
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


_LARGE = 2**18
_PIXELS_PER_CHANNEL = 2


def using_patches(kernels: Iterable[Tensor]) -> AbstractContextManager[object]:
    """With wider vectors than AVX2's, some processors convolve far faster than they multiply matrices."""
    return _Patches() if has_large(kernels) and torch.backends.cpu.get_cpu_capability() == "AVX2" else nullcontext()


def has_large(kernels: Iterable[Tensor]) -> bool:
    return any(kernel.is_cpu and kernel.numel() >= _LARGE for kernel in kernels)


def convolve(
    x: Tensor, kernel: Tensor, bias: Tensor | None, stride: tuple[int, ...], margin: tuple[int, ...]
) -> Tensor:
    """Compute `conv2d` as a matrix product. The kernel and the result have their channels last."""
    padded = pad(x.permute(0, 2, 3, 1), (0, 0, margin[1], margin[1], margin[0], margin[0]))
    height, width = kernel.shape[2:]
    down, across = padded.shape[1] - height + 1, padded.shape[2] - width + 1
    shifted = [
        padded[:, top : top + down : stride[0], left : left + across : stride[1]]
        for top in range(height)
        for left in range(width)
    ]
    return linear(torch.cat(shifted, -1), kernel.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


def _pays(x: Tensor, kernel: Tensor, bias: object, stride: Any, margin: Any, dilation: object, groups: int) -> bool:
    is_usual = x.ndim == 4 and dilation == (1, 1) and groups == 1
    if not (is_usual and all(isinstance(pair, tuple) and len(pair) == 2 for pair in (stride, margin))):
        return False
    is_few = x[:, 0].numel() <= _PIXELS_PER_CHANNEL * len(kernel) * stride[0] * stride[1]
    return is_few and kernel.numel() >= _LARGE and kernel.is_contiguous(memory_format=torch.channels_last)


class _Patches(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and len(args) == 7 and _pays(*args):  # as nn.Conv2d calls it
            return convolve(*args[:5])
        return function(*args, **kwargs or {})
