"""TPA's candidates: tokens that the student might write instead, all in one pass under a ribbon mask."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedsim.clients.multimodal.feeding import Lines, scores_at


class Candidates(NamedTuple):
    """Each is (rows, candidates)."""

    ids: Tensor
    places: Tensor
    """That of the answer's token for which it stands in."""
    counts: Tensor
    """How often it was drawn there, and 0 for padding."""


def draw(logits: Tensor, count: int, top_p: float, rng: np.random.Generator) -> Tensor:
    """(places, count), with replacement, from the fewest likeliest tokens that hold `top_p`, and any that tie."""
    chances = logits.detach().softmax(dim=1).cpu().numpy()
    drawn = []
    for own, uniforms in zip(chances, rng.random((len(chances), count)), strict=True):
        falling = np.sort(own)[::-1]
        last = min(int(np.searchsorted(falling.cumsum(dtype=np.float64), top_p)), len(own) - 1)
        nucleus = np.flatnonzero(~(own < falling[last]))  # NaN stays in, for the loss to show
        cumulative = own[nucleus].cumsum(dtype=np.float64)
        drawn.append(nucleus[np.searchsorted(cumulative[:-1], uniforms * cumulative[-1], side="right")])
    return torch.from_numpy(np.stack(drawn))


def gather(lines: Lines, drawn: Tensor, ends: Collection[int] = ()) -> Candidates:
    """A token that was drawn twice at one place goes in once. One that ends the answer has nothing after it."""
    rows, indices = (each[:, None].expand_as(drawn) for each in lines.is_answering.nonzero().T)
    goes_on = ~torch.isin(drawn, torch.tensor(list(ends), dtype=torch.int64))
    found, counts = torch.stack([rows, indices + 1, drawn], dim=-1)[goes_on].unique(dim=0, return_counts=True)
    sizes = found[:, 0].bincount(minlength=len(lines.ids)).tolist()
    return Candidates(*(pad_sequence(list(each.split(sizes)), True) for each in (found[:, 2], found[:, 1], counts)))


def ribbon(ids: Tensor, candidates: Tensor, places: Tensor, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """A causal model's inputs, with the candidates after `ids`, whose padding must be on the right.

    A candidate takes the position in `places`, and sees the tokens before it and itself. The others stay causal, and
    see no candidate. The mask is additive, so `dtype` is the model's.
    """
    ordinary = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    positions = torch.cat([ordinary, places], dim=1)
    keys = torch.arange(positions.shape[1], device=ids.device)
    sees = (keys < positions[..., None]) | (keys == keys[:, None])
    mask = torch.zeros_like(sees, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)
    return {
        "input_ids": torch.cat([ids, candidates], dim=1),
        "attention_mask": mask[:, None],
        "position_ids": positions,
    }


@torch.no_grad()
def takes_ribbon(network: Any) -> bool:
    """Whether a small ribbon equals separate passes. It does not with recurrent layers, or with ALiBi's positions."""
    dtype, ids = network.get_output_embeddings().weight.dtype, torch.tensor([[5, 6, 7, 4, 5, 6]])
    inputs = ribbon(ids, torch.tensor([[7, 4]]), torch.tensor([[2, 2]]), dtype)
    alone = scores_at(network, {"input_ids": torch.tensor([[5, 6, 4]])}, torch.arange(3)[None] == 2)
    try:
        together = scores_at(network, inputs, torch.arange(8)[None] == 7)
    except (ValueError, RuntimeError, TypeError, IndexError):
        return False
    return bool((together - alone).norm() <= max(1e-3, 8 * torch.finfo(dtype).eps) * alone.norm())
