"""Edits of a frozen model's hidden states.

LoReFT (Wu et al. 2024, arXiv:2404.03592) makes a low-rank edit of a block's output. LoFiT (Yin et al. 2024,
arXiv:2406.01563) scales or shifts the attention heads' outputs, where they enter the matrix that joins them.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsim import Weights

R, W, B = ".reft_R", ".reft_W", ".reft_b"
"""What follows a block's name in the names of its three tensors."""
SCALE, OFFSET = ".lofit_scale", ".lofit_offset"
"""What follows the name of a matrix that joins attention heads. Each is a vector over all its inputs."""


def orthonormal(rows: Tensor) -> Tensor:
    """Gram-Schmidt, with a gradient. Every use of R goes through it, so a step or an average cannot spoil R."""
    q, r = torch.linalg.qr(rows.T)
    return torch.where(r.diagonal() < 0, -q, q).T.contiguous()


def edit(hidden: Tensor, r: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """h + R^T (W h + b - R h), for an R with orthonormal rows."""
    return hidden + ((hidden.to(r.dtype) @ (w - r).T + b) @ r).to(hidden.dtype)


def new_intervention(block: str, width: int, rank: int, dtype: torch.dtype = torch.float32) -> Weights:
    """Create the tensors of a LoReFT intervention that initially changes nothing.

    R is drawn from torch's global generator, W equals R, and b is zero.

    Args:
        block: The name of the module whose output is edited, as in `network.named_modules()`.
        width: The size of that output's last axis.
        rank: The number of directions to edit.
        dtype: The tensors' type.

    Returns:
        R, W and b by name, for `intervening`.

    Examples:
        >>> from fedsim.clients.language.coca import new_intervention
        >>> {name: tuple(tensor.shape) for name, tensor in new_intervention("h.0", width=8, rank=2).items()}
        {'h.0.reft_R': (2, 8), 'h.0.reft_W': (2, 8), 'h.0.reft_b': (2,)}
    """
    r = orthonormal(torch.randn(rank, width, dtype=dtype))
    return {block + R: r, block + W: orthonormal(r), block + B: torch.zeros(rank, dtype=dtype)}


def strongest_heads(scales: Tensor, count: int) -> Tensor:
    """True for the `count` heads whose scale has the largest norm, along the last axis. A tie goes to the first."""
    norms: Tensor = scales.detach().norm(dim=-1)
    ranks = norms.flatten().argsort(descending=True, stable=True).argsort()
    return (ranks < count).view_as(norms)


@contextmanager
def intervening(network: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Apply LoReFT or LoFiT edits to a network, within a `with` block.

    Every position is edited, but only in this thread's forward passes. Gradients reach the tensors.

    Args:
        network: The model to edit.
        weights: Tensors from `new_intervention`, or from a run's `interventions/` folder.

    Examples:
        >>> import torch
        >>> from fedsim.clients.language.coca import intervening, new_intervention
        >>> network, x = torch.nn.Sequential(torch.nn.Identity()), torch.ones(1, 4)
        >>> weights = new_intervention("0", width=4, rank=1)
        >>> weights["0.reft_b"] += 2  # shift by 2 along the edited direction
        >>> with intervening(network, weights):
        ...     round(float((network(x) - x).norm()), 3)
        2.0
    """
    thread = threading.get_ident()

    def change(tensors: tuple[Tensor, ...], _: object, inputs: object, output: Any) -> Any:
        if threading.get_ident() != thread:  # threads share a backbone
            return None
        hidden = output[0] if isinstance(output, tuple) else output
        edited = edit(hidden, *(tensor.to(hidden.device) for tensor in tensors))
        return (edited, *output[1:]) if isinstance(output, tuple) else edited

    def steer(kind: str, vector: Tensor, _: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if threading.get_ident() != thread:
            return None
        heads, vector = inputs[0], vector.to(inputs[0].device)
        return (heads * (1 + vector) if kind == SCALE else heads + vector).to(heads.dtype), *inputs[1:]

    with ExitStack() as hooks:
        for kind in (SCALE, OFFSET):
            for name in (name for name in weights if name.endswith(kind)):
                matrix = network.get_submodule(name.removesuffix(kind))
                hooks.enter_context(matrix.register_forward_pre_hook(partial(steer, kind, weights[name])))
        for block in (name.removesuffix(R) for name in weights if name.endswith(R)):
            tensors = (orthonormal(weights[block + R]), weights[block + W], weights[block + B])
            # First, so that the hidden states which transformers records are the edited ones.
            hooks.enter_context(
                network.get_submodule(block).register_forward_hook(partial(change, tensors), prepend=True)
            )
        yield
