"""LoReFT (Wu et al. 2024, arXiv:2404.03592): a low-rank edit of the output of a frozen model's blocks."""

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


def orthonormal(rows: Tensor) -> Tensor:
    """Gram-Schmidt, with a gradient. Every use of R goes through it, so a step or an average cannot spoil R."""
    q, r = torch.linalg.qr(rows.T)
    return torch.where(r.diagonal() < 0, -q, q).T.contiguous()


def edit(hidden: Tensor, r: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """h + R^T (W h + b - R h), for an R with orthonormal rows."""
    return hidden + ((hidden.to(r.dtype) @ (w - r).T + b) @ r).to(hidden.dtype)


def new_intervention(block: str, width: int, rank: int, dtype: torch.dtype = torch.float32) -> Weights:
    """W = R and b = 0, which changes nothing. R is drawn from torch's generator."""
    r = orthonormal(torch.randn(rank, width, dtype=dtype))
    return {block + R: r, block + W: orthonormal(r), block + B: torch.zeros(rank, dtype=dtype)}


@contextmanager
def intervening(network: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Inside, this thread's passes through the network are edited at every position of each block in `weights`."""
    thread = threading.get_ident()

    def change(tensors: tuple[Tensor, ...], _: object, inputs: object, output: Any) -> Any:
        if threading.get_ident() != thread:  # threads share a backbone
            return None
        hidden = output[0] if isinstance(output, tuple) else output
        edited = edit(hidden, *(tensor.to(hidden.device) for tensor in tensors))
        return (edited, *output[1:]) if isinstance(output, tuple) else edited

    with ExitStack() as hooks:
        for block in (name.removesuffix(R) for name in weights if name.endswith(R)):
            tensors = (orthonormal(weights[block + R]), weights[block + W], weights[block + B])
            # First, so that the hidden states which transformers records are the edited ones.
            hooks.enter_context(
                network.get_submodule(block).register_forward_hook(partial(change, tensors), prepend=True)
            )
        yield
