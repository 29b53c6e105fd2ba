"""Dropout layers that draw from their thread's own generator, so that clients with them can train side by side.

The generator is seeded as the global one would be, and is used as torch uses that. So the masks are the same.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType

import torch
from torch import Tensor, nn

from fedsim.common.randomness import thread_generator


@contextmanager
def dropping_by_thread(module: nn.Module) -> Iterator[None]:
    """Whatever else draws in the module still uses the global generators."""
    layers = [layer for layer in module.modules() if type(layer) is nn.Dropout and "forward" not in vars(layer)]
    for layer in layers:
        vars(layer)["forward"] = MethodType(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def forward(layer: nn.Dropout, input: Tensor) -> Tensor:  # the names are torch's, for keywords and for pickling
    is_usual = layer.training and 0 < layer.p < 1 and not torch.compiler.is_compiling()
    generator = thread_generator() if is_usual and not torch._C._are_functorch_transforms_active() else None
    if generator is None or not input.is_cpu or input.is_nested:
        return nn.Dropout.forward(layer, input)
    if torch._C._current_graph_task_id() != -1:
        # Activation checkpointing is repeating a pass, and has rewound only torch's global generator, so this mask is
        # wrong. A global draw makes the runtime discard the work, and do it again in one thread.
        random.random()
    mask = torch.empty_like(input).bernoulli_(1 - layer.p, generator=generator).div_(1 - layer.p)
    return input.mul_(mask) if layer.inplace else input * mask
