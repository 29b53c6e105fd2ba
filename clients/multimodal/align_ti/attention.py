"""IVA's weights: where a teacher's instruction looks in the image, and in which layer that depends on the question."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.clients.multimodal.feeding import Lines, scores_at


def blocks_of(network: Any) -> nn.ModuleList:
    """The transformer blocks of a network's language model."""
    return next(module for module in network.get_decoder().modules() if isinstance(module, nn.ModuleList))


def visual_weights(attention: Tensor, is_question: Tensor, is_visual: Tensor) -> Tensor:
    """IVA's weight for each token, from one layer's attention of shape (rows, heads, tokens, tokens).

    It is the mean over heads and the question's tokens, scaled to sum to 1 over the visual tokens. A row without visual
    tokens gets zeros.
    """
    looks = (attention.detach().float().mean(dim=1).cpu() * is_question[..., None]).sum(dim=1) * is_visual
    looks = looks.where(looks.sum(dim=1, keepdim=True) > 0, is_visual)  # where it has all rounded to zero
    return looks / looks.sum(dim=1, keepdim=True).clamp(min=torch.finfo(looks.dtype).tiny)


def relevance(first: Tensor, second: Tensor) -> Tensor:
    """1 - cos, between the weights for two questions about one image. Its mean over pairs is the layer's IRS."""
    return (1 - torch.cosine_similarity(first.double(), second.double(), dim=-1)).clamp(min=0)


@contextmanager
def watching(teacher: Any, lines: Lines, layers: Sequence[int]) -> Iterator[list[Tensor]]:
    """Collect the IVA weights of some layers during one pass over `lines`, without keeping their whole attention."""
    thread, found, width = threading.get_ident(), [], lines.ids.shape[1]

    def note(_: object, inputs: object, outputs: tuple[Tensor, Tensor | None]) -> None:
        if threading.get_ident() != thread:  # threads share a network
            return
        if outputs[1] is None:
            raise ValueError('the teacher shows no attention. Load it with attn_implementation="eager"')
        found.append(visual_weights(outputs[1][..., :width, :width], lines.is_question, lines.ids < 0))

    with ExitStack() as hooks:
        for block in (blocks_of(teacher)[layer] for layer in layers):
            attention = next(part for part in block.children() if "Attention" in type(part).__name__)
            hooks.enter_context(attention.register_forward_hook(note))
        yield found


@torch.no_grad()
def weights_by_layer(teacher: Any, lines: Lines) -> list[Tensor]:
    """(layers, visual tokens) for each row."""
    with watching(teacher, lines, range(len(blocks_of(teacher)))) as found:
        scores_at(teacher, lines.inputs, torch.zeros_like(lines.is_real))
    return [own[:, ids < 0] for own, ids in zip(torch.stack(found, dim=1), lines.ids, strict=True)]
