"""TPA's candidates: tokens that the student might write instead, all in one pass under a ribbon mask."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedsim.clients.multimodal.feeding import Lines, scores_at


class Candidates(NamedTuple):
    """The tokens that the student sampled. Each field has shape (rows, candidates)."""

    ids: Tensor
    places: Tensor
    """The position of the answer token that each candidate replaces."""
    counts: Tensor
    """How often it was drawn there, and 0 for padding."""


def draw(logits: Tensor, count: int, top_p: float, rng: np.random.Generator) -> Tensor:
    """Sample `count` tokens at each position, with replacement, from the nucleus that holds `top_p`."""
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
    """Collect the distinct sampled tokens with their counts, except those that end an answer."""
    rows, indices = (each[:, None].expand_as(drawn) for each in lines.is_answering.nonzero().T)
    goes_on = ~torch.isin(drawn, torch.tensor(list(ends), dtype=torch.int64))
    found, counts = torch.stack([rows, indices + 1, drawn], dim=-1)[goes_on].unique(dim=0, return_counts=True)
    sizes = found[:, 0].bincount(minlength=len(lines.ids)).tolist()
    return Candidates(*(pad_sequence(list(each.split(sizes)), True) for each in (found[:, 2], found[:, 1], counts)))


def ribbon(ids: Tensor, candidates: Tensor, places: Tensor, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Build the inputs that evaluate many alternative tokens in one pass of a causal model.

    The candidates are appended to `ids`. Each attends to itself and to the tokens before its position. The ordinary
    tokens attend to no candidate.

    Args:
        ids: Token ids of shape (rows, tokens), padded on the right.
        candidates: The alternative tokens, with shape (rows, candidates).
        places: The position that each candidate takes.
        dtype: The model's type, for the additive attention mask.

    Returns:
        The model's `input_ids`, `attention_mask` and `position_ids`.

    Examples:
        >>> import torch
        >>> from fedsim.clients.multimodal.align_ti import ribbon
        >>> inputs = ribbon(torch.tensor([[5, 6, 7]]), torch.tensor([[9]]), torch.tensor([[1]]))
        >>> inputs["position_ids"].tolist(), (inputs["attention_mask"][0, 0, -1] == 0).tolist()
        ([[0, 1, 2, 1]], [True, False, False, True])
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
